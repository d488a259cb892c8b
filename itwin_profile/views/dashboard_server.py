"""Runs Streamlit in this process. It is also the script that Streamlit executes for each visitor."""

import socket
from typing import Any

from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.views.dashboard import JobCatalog, show

_catalog: JobCatalog | None = None
_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorDetails": "none",
    "client.toolbarMode": "minimal",
    "global.developmentMode": False,
    "logger.hideWelcomeMessage": True,  # To print it, Streamlit would ask the internet for this machine's address.
    "logger.level": "warning",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,  # A full collection takes longer than a refresh.
    "server.fileWatcherType": "none",
    "server.headless": True,
    "theme.base": "light",
    "theme.primaryColor": "#2563eb",
}


def check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ProfileError(f"cannot listen on {host}:{port} ({reason}); give another --port or --host") from None


def serve(catalog: JobCatalog, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM."""
    global _catalog
    _catalog = catalog
    # Streamlit would also look up this machine's addresses to judge a visitor from another origin.
    net_util: Any = import_extra("streamlit.net_util", "dashboard")
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None
    bootstrap = import_extra("streamlit.web.bootstrap", "dashboard")
    options = {**_OPTIONS, "server.address": host, "server.port": port}
    bootstrap.load_config_options(options)
    bootstrap.run(__file__, False, [], options)


if __name__ == "__main__":
    from itwin_profile.views import dashboard_server

    assert dashboard_server._catalog is not None, "start the dashboard with `itwin-profile dashboard`"
    show(dashboard_server._catalog)
