#!/usr/bin/env bash
# Make a task from Harbor's template in the current directory, and have the oracle agent solve it on dsec.
# The oracle stands in for a model: it runs the task's own solution.
set -euo pipefail

harbor init --task example/greeting --no-pytest --description "Write a greeting"
echo "Write hello to /logs/artifacts/greeting.txt." >greeting/instruction.md
printf '\nRUN echo hello >word.txt\n' >>greeting/environment/Dockerfile
printf '\ncp word.txt /logs/artifacts/greeting.txt\n' >>greeting/solution/solve.sh
printf '\ngrep -cx hello /logs/artifacts/greeting.txt >/logs/verifier/reward.txt\n' >>greeting/tests/test.sh

harbor run --path greeting --agent oracle --env dsec.integrations.harbor:DsecEnvironment "$@"
