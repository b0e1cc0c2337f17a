"""Network policy. No packet ever leaves a sandbox: its connections end in the *router*, which makes its own.

A sandbox with rules gets a TUN device, whose other end the router holds. The router is a process beside the keeper,
started on first need, and without privileges. If it dies, the devices go with it.

    control   in the keeper: each sandbox's rules, and the router's life
    devices   in the keeper: the devices and namespaces that the router is handed
    router    the process; a `link` for each sandbox answers DNS and decides on each connection by its `policy`
    stack     turns a sandbox's packets into sockets, with the kernel's TCP
    mirror    PyPI, less what the rules hide
"""
