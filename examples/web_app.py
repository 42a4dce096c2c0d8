"""Choose a headline for each visitor, in any number of web workers.

brigand server --data data &
BRIGAND_SERVER=data/agent.url gunicorn --pythonpath examples --workers 4 --preload web_app:app
"""

import html
import os
from http.cookies import SimpleCookie
from urllib.parse import quote, unquote

from brigand import Agent

HEADLINES = ["Ten ways to save", "Stop overpaying", "What your bank won't say"]
WINDOW_S = 1800

# Made before gunicorn forks, or after: either way each worker gets its own identity.
agent = Agent("headlines", arms=HEADLINES, server=os.environ["BRIGAND_SERVER"], reward_window=WINDOW_S)


def app(request, respond):
    cookies = {name: unquote(morsel.value) for name, morsel in SimpleCookie(request.get("HTTP_COOKIE", "")).items()}
    headers = [("Content-Type", "text/html; charset=utf-8")]
    if request["PATH_INFO"] == "/read":
        # Any worker may get the click. A missing, forged or used token changes nothing.
        agent.reward(cookies.get("token", ""), 1)
        page = "<p>Thank you for reading.</p>"
    elif request["PATH_INFO"] == "/":
        # A visitor who comes back sees the same headline, and is one view.
        if not cookies.keys() >= {"arm", "token"}:
            decision = agent.choose()
            cookies = {"arm": decision.arm, "token": decision.token}
            for name, value in cookies.items():
                headers.append(("Set-Cookie", f"{name}={quote(value)}; Max-Age={WINDOW_S}; HttpOnly; SameSite=Lax"))
        page = f'<h1><a href="/read">{html.escape(cookies["arm"])}</a></h1>'
    else:
        respond("404 Not Found", headers)
        return []
    respond("200 OK", headers)
    return [page.encode()]
