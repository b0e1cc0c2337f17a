"""The agent program of a hosted loop. It runs in a worker sandbox, and knows nothing of preemption."""

import sys

import dsec_agent  # type: ignore[import-not-found]

messages = [{"role": "user", "content": "Append a line to /work/log."}]
for _ in range(int(sys.argv[1])):
    reply = dsec_agent.chat(messages)  # or openai.OpenAI().chat.completions.create(...)
    result = dsec_agent.run(reply["content"])
    messages += [reply, {"role": "user", "content": result.stdout}]

log = dsec_agent.run("cat /work/log").stdout
dsec_agent.reward(log.count("a"), info=log)
