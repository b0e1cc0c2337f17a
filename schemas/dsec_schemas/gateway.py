"""How HTTP clients find the gateway and show it a token."""

_PREFIX = "e2b_"


def api_key(token: str) -> str:
    """The token in the form that E2B's clients insist on, which is also safe in a URL."""
    return _PREFIX + token.encode().hex()


def token_of(credential: str) -> str:
    """From a token or its `api_key`."""
    try:
        return bytes.fromhex(credential[len(_PREFIX) :]).decode() if credential.startswith(_PREFIX) else credential
    except ValueError:
        return credential


def variables(url: str, token: str) -> dict[str, str]:
    """What points HTTP clients at the gateway."""
    return {
        "DSEC_HTTP_URL": url,
        "DSEC_DASHBOARD_URL": f"{url}/dashboard/#token={token}",
        "DSEC_RUN_CODE_URL": f"{url}/t/{api_key(token)}/run_code",
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_API_KEY": api_key(token),
    }
