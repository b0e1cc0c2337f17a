from dsec_common import service
from dsec_nodeagent.agent import serve

service.run(serve)
