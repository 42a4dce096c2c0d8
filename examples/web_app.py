"""Choose a headline for each visitor, in any number of web workers.

brigand server --data data &
BRIGAND_SERVER=data/agent.url gunicorn --pythonpath examples --workers 4 --preload web_app:app
"""

import html
import os

from brigand import Agent

HEADLINES = ["Ten ways to save", "Stop overpaying", "What your bank won't say"]
WINDOW_S = 1800

# Made before gunicorn forks, or after: either way each worker gets its own identity.
agent = Agent("headlines", arms=HEADLINES, server=os.environ["BRIGAND_SERVER"], reward_window=WINDOW_S)


def app(request, respond):
    # Not with SimpleCookie, which drops them all if another script on the site has set one that it dislikes.
    cookies = dict(cookie.strip().partition("=")[::2] for cookie in request.get("HTTP_COOKIE", "").split(";"))
    token, headers = cookies.get("token"), [("Content-Type", "text/html; charset=utf-8")]
    if request["PATH_INFO"] == "/read":
        # Any worker may get the click. A missing, forged or used token changes nothing.
        agent.reward(token, 1)
        page = "<p>Thank you for reading.</p>"
    elif request["PATH_INFO"] == "/":
        # A visitor who comes back sees the same headline, and is one view.
        decision = agent.choose(previous=token)
        if decision.token != token:
            headers.append(("Set-Cookie", f"token={decision.token}; Max-Age={WINDOW_S}; HttpOnly; SameSite=Lax"))
        page = f'<h1><a href="/read">{html.escape(decision.arm)}</a></h1>'
    else:
        respond("404 Not Found", headers)
        return []
    respond("200 OK", headers)
    return [page.encode()]
