"""A SWE-ReX deployment. Its runtime is ours too, so no server runs in the sandbox and the image needs no Python."""

from dsec.integrations.swe_rex.deployment import DsecDeployment as DsecDeployment
