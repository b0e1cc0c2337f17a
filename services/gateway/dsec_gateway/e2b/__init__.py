"""E2B's API: the control plane (`sandboxes`, `templates`, `builds`), and what `envd` answers inside a sandbox."""

from dsec_gateway.e2b import builds, files, lacking, processes, rpc, sandboxes, templates, transfers

routes = [
    *sandboxes.routes,
    *builds.routes,
    *templates.routes,
    *transfers.routes,
    *rpc.routes("process.Process", processes.methods),
    *rpc.routes("filesystem.Filesystem", files.methods),
    *lacking.routes,
]
