"""The dashboard as a web application: its page, and a frame for each of its refreshes."""

from typing import Any
from urllib.parse import urlencode

from itwin_profile.errors import import_extra
from itwin_profile.recording.layout import find_streams
from itwin_profile.views import pages
from itwin_profile.views.dashboard import JobCatalog

flask = import_extra("flask", "dashboard")


def make_app(catalog: JobCatalog) -> Any:
    app, request = flask.Flask(__name__, static_folder=None), flask.request

    def page() -> Any:
        if "job" not in request.args and not catalog.ask_source and find_streams(catalog.path):
            return flask.redirect(f"?{urlencode({**request.args, 'job': catalog.path.name}, errors='replace')}")
        return pages.templates().get_template("dashboard.html").render(title="itwin-profile")

    def frame() -> Any:
        return catalog.frame(request.args.get("job"), request.args.get("whole") != "true")

    app.add_url_rule("/", "page", page)
    app.add_url_rule("/plotly.js", "plotly", lambda: flask.Response(pages.plotly_js(), mimetype="text/javascript"))
    app.add_url_rule("/frame", "frame", frame)
    return app
