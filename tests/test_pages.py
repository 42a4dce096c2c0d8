"""The pages that a server serves, and who may see them."""

import html
import http.client
import re
import socket
import ssl
import stat
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from conftest import cli, eventually, free_port

import brigand


def fetch(url, method="GET", *, certificate=None, **headers):
    """The response, with its `text`. Over TLS, the server must show `certificate`."""
    parts = urlsplit(url)
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        context.check_hostname = False
        connection = http.client.HTTPSConnection("127.0.0.1", parts.port, context=context)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", parts.port)
    try:
        connection.request(method, f"{parts.path}?{parts.query}", headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def printed_address(server):
    return re.search(r"https?://\S+", server.process.stdout.readline())[0]


def links(text):
    return [html.unescape(link) for link in re.findall(r'<a href="([^"]*\?[^"]*)"', text)]


def test_the_list_leads_to_each_experiment_whatever_its_name(server):
    url, names = printed_address(server), ["..", "<b>a/b?c=d&e#f</b>", "naïve 100% +"]
    for name in names:
        server.admin.create(name, agents=2, family="<u>kin</u>")

    listing = fetch(url)
    assert "default-src 'none'" in listing.headers["Content-Security-Policy"]
    assert "<b>" not in listing.text
    titles = [re.search("<title>(.*) · ", fetch(url + link).text)[1] for link in links(listing.text)]
    assert list(map(html.unescape, titles)) == names
    missing = fetch(f"{url}experiment?name=%3Cb%3E")
    assert (missing.status, "<b>" in missing.text) == (404, False)


def test_the_list_shows_families(server):
    url = printed_address(server)
    server.admin.create("first", agents=1, horizon=500, family="<u>kin</u>")
    brigand.Worker("first", server.url).run()
    assert eventually(lambda: "&lt;u&gt;kin" in fetch(url).text)


def test_a_long_list_comes_a_part_at_a_time(server):
    url = printed_address(server)
    for number in range(203):
        server.admin.create(f"test {number:03}", arms=["a"], algorithm="pooled")
    *experiments, onward = links(fetch(url).text)
    assert len(experiments) == 200
    assert links(fetch(url + onward).text) == [f"experiment?name=test+{number}" for number in (200, 201, 202)]


def test_on_loopback_only_its_own_names_may_read_and_nobody_may_write(server):
    url = printed_address(server)
    assert url.startswith("http://127.0.0.1:")
    assert [fetch(url, Host=host).status for host in ("localhost:9000", "[::1]:9000", "127.0.0.1")] == [200] * 3
    assert [fetch(url + path, Host="127.0.0.1.example").status for path in ("", "metrics")] == [403] * 2
    assert fetch(url, "POST").status == 405


def test_other_machines_need_tls_and_a_secret_that_is_never_printed_and_can_be_rotated(unstarted_server):
    port = free_port()
    server = unstarted_server.start("--pages", f"0.0.0.0:{port}", "--advertise-pages", f"localhost:{port}")
    line, url, link_file = server.process.stdout.readline(), f"https://localhost:{port}/", server.data / "page.url"
    link = link_file.read_text().strip()
    secret = link.removeprefix(f"{url}?key=")

    def get(address, **headers):
        return fetch(address, certificate=server.data / "certificate.pem", **headers)

    assert f"{url} " in line
    assert str(link_file) in line
    assert stat.S_IMODE(link_file.stat().st_mode) == 0o600
    assert [get(url + path).status for path in ("", "metrics", "?key=", "?key=%C3%A9", "other")] == [401] * 5
    assert get(url, Authorization=f"Bearer {urlsplit(server.url).username}").status == 401
    assert get(f"{url}metrics", Authorization=f"Bearer {secret}").status == 200
    welcome = get(link)
    cookie = welcome.headers["Set-Cookie"].partition(";")[0]
    assert (welcome.status, welcome.headers["Location"]) == (303, "/")
    assert secret not in get(url, Cookie=cookie).text
    assert get(url, Cookie=cookie).status == 200
    with pytest.raises(brigand.BrigandError, match="refused the secret"):
        brigand.Client(server.url.replace(urlsplit(server.url).username, secret)).experiments()

    rotated = cli("rotate", "--data", server.data)
    eventually(lambda: get(url, Cookie=cookie).status == 401)
    assert get(link_file.read_text().strip()).status == 303
    server.process.terminate()
    assert server.process.wait() == 0
    assert secret not in line + rotated.stdout + server.process.stdout.read() + server.log.read_text()


def test_insecure_pages_need_neither():
    with brigand.Server("data", "127.0.0.1:0", insecure=True, pages="0.0.0.0:0") as server:
        assert Path("data/page.url").read_text() == f"{server.page_url}\n"
        assert fetch(server.page_url).status == 200


def test_the_usual_port_gives_way_but_a_chosen_one_does_not():
    with (
        brigand.Server("one", "127.0.0.1:0", pages=True) as one,
        brigand.Server("two", "127.0.0.1:0", pages=True) as two,
    ):
        assert one.page_url != two.page_url
        taken = urlsplit(two.page_url).netloc
        refused = cli("server", "--data", "three", "--listen", "127.0.0.1:0", "--pages", taken, status=1)
        assert f"cannot serve pages on {taken}" in refused.stderr


def test_a_visitor_who_lingers_neither_holds_up_the_server_nor_keeps_its_port(capfd):
    address = "127.0.0.1", free_port()
    for _ in range(2):
        with socket.socket() as visitor:
            with brigand.Server("data", "127.0.0.1:0", pages="{}:{}".format(*address)) as server:
                visitor.connect(address)
                visitor.sendall(b"GET / HTTP/1.1\r\n")
                assert fetch(server.page_url).status == 200
            assert visitor.recv(1) == b""
    assert capfd.readouterr() == ("", "")


def test_the_web_libraries_wait_for_a_visitor(spawn):
    script = """
import sys, brigand
with brigand.Server("data", "127.0.0.1:0", pages="127.0.0.1:0"):
    print(sys.modules.keys() & {"starlette", "uvicorn", "jinja2", "prometheus_client"})
"""
    assert spawn("-c", script, command=[sys.executable]).communicate() == ("set()\n", "")


def test_a_server_that_is_stopped_while_agents_attend_prints_nothing(spawn, capfd):
    with brigand.Server("data", "127.0.0.1:0") as server, brigand.Client(server.admin_url) as admin:
        admin.create("short of one", agents=2)
        spawn("agent", "short of one", "--server", "data/agent.url")
        eventually(
            lambda: [row["health"] for row in admin.status("short of one", details=True).agent_table] == ["alive"]
        )
    assert capfd.readouterr() == ("", "")
