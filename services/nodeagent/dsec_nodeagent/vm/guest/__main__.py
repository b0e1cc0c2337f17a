"""The argument is "image" in a guest that has booted from the payload, and "disk" in a user's own."""

import sys

import uvloop

from dsec_nodeagent.vm.guest.agent import serve

uvloop.run(serve(own_disk=sys.argv[1] == "disk"))
