"""The dashboard: a static page, and the JSON that it asks for. Only the JSON needs a token."""

from dsec_gateway.dashboard import api, page

routes = [*page.routes, *api.routes]
