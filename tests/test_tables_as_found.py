"""Tables that were not written for brigand: other headers, a row for each visitor or day, other formats."""

import csv
import enum
import json
import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from conftest import cli, cli_json
from hypothesis import given, settings
from hypothesis import strategies as st

import brigand
from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.spec.options import titles_by_role
from brigand.common.spec.tables.arms import read_arms
from brigand.common.spec.tables.cases import read_cases
from brigand.common.spec.tables.delimited import DelimitedSheet

USUAL = "Variant,Visitors,Conversions\nOld page,21000,120\nNew page,21300,265\n"
ROWS = [
    {"Variant": "Old page", "Visitors": 21000, "Conversions": 120},
    {"Variant": "New page", "Visitors": 21300, "Conversions": 265},
]
COUNTS = {"Old page": (120, 21000), "New page": (265, 21300)}


def saved(text, name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save("table.xlsx")
    return "table.xlsx"


def counts(table):
    return dict(zip(table.names, zip(table.successes, table.trials, strict=True), strict=True))


def refusal(source, columns=None):
    with pytest.raises(InputError) as caught:
        read_arms(source, columns)
    [line] = str(caught.value).splitlines()
    return line


def test_usual_headers_are_understood_and_the_output_says_how():
    done = cli("simulate", "--arms", saved(USUAL), "--runs", 1, "--horizon", 100, "--json")
    assert "read 'Variant' as arm, 'Visitors' as trials, 'Conversions' as successes" in done.stderr
    assert counts(read_arms("table.csv")[0]) == COUNTS


def test_an_experiment_column_makes_tasks_unless_each_would_have_one_arm():
    text = "experiment,arm,successes,trials\nrate,low,57,80\nrate,baseline,91,120\nsize,small,54,80\nsize,baseline,9,12"
    assert {table.task: counts(table) for table in read_arms(saved(text))} == {
        "rate": {"low": (57, 80), "baseline": (91, 120)},
        "size": {"small": (54, 80), "baseline": (9, 12)},
    }
    assert [table.names for table in read_arms(saved("experiment,arm\n1,a\n2,b"))] == [["a", "b"]]


@pytest.mark.parametrize(
    "text",
    [
        "visitor,arm,converted\n1,old,0\n2,new,1\n3,old,1\n4,new,1\n",
        "group;clicked\nold;no\nnew;TRUE\nold;Yes\nnew;1\n",
        "user_id,variant,sessions,converted\n7,old,3,0\n8,new,1,1\n9,old,5,1\n7,new,2,1\n",
        "Datum,Variant,Visitors,Conversions\n01.02.2024,old,1,0\n01.02.2024,new,2,2\n02.02.2024,old,1,1\n",
        "Day,Ad name,Age,Impressions,Link clicks\n1,old,18,1,\n1,old,25,1,1\n2,new,18,2,2\n2,idle,18,0,\n",
        "Ad name,Impressions,Link clicks\n,4,3\nold,2,1\nnew,2,2\n",
        "Variant,Users,Orders\nold,2,1\nnew,2,2\nTotal,4,3\n",
        "experiment,variant,users,orders\nx,All,4,3\nx,old,2,1\nx,new,2,2\n",
        "arm,case,reward,error\nold,,0,\nnew,,1,\nnew,,,timeout\nold,,1,\nnew,,1,\n",
        "| Variant | Visitors | Conversions |\n|:--|--:|--:|\n| old | 2 | 1 |\n| new | 2 | 2 |\n",
    ],
)
def test_rows_for_each_visitor_or_day_are_summed(text):
    [table] = read_arms(saved(text))
    assert counts(table) == {"old": (1, 2), "new": (2, 2)}
    assert table.means == [0.5, 1]
    assert table.reading


def test_outcomes_that_are_amounts_give_means_and_sds():
    [table] = read_arms(saved("user,variant,revenue\n1,a,0\n2,a,0\n3,a,30\n4,b,2\n5,b,4.5\n6,b,7"))
    assert table.means == [10, 4.5]
    assert table.sds == pytest.approx([300**0.5, 2.5])


@pytest.mark.parametrize(
    "text",
    [
        "variant,visitors,conversions\na,10,1\nb,10,2\na,10,3",
        "variant,visitors,conversions,note\na,10,1,x\nb,10,2,y\na,10,3,z",
        "date,variant,visitors,conversions\nMay,a,10,1\nMay,b,10,2\nMay,a,10,3",
        "date,variant,visitors,conversions\nMay,a,10,1\nJune,b,10,2\nMay,a,10,1",
        "name,prompt,score\na,x,0.5\nb,y,0.7\na,z,0.6",
        "date,arm,mean\nMay,a,0.5\nMay,b,0.7\nJune,a,0.6",
    ],
)
def test_a_summary_that_repeats_an_arm_is_refused(text):
    assert re.search("line 4, .*'a' is already on line 2", refusal(saved(text)))


@pytest.mark.parametrize(
    ("text", "means"),
    [
        ("Variante;Besucher;Käufe\nalt;200;10\nneu;100;20", [0.05, 0.2]),
        ("Ad name,Impressions,Link clicks,Purchases\na,200,10,1\nb,100,20,2", [0.05, 0.2]),
        ("variant,sessions_in_checkout,purchases,rate_pct\na,200,10,5.0\nb,100,20,20.0", [0.05, 0.2]),
        ("Name,Variant,Visitors,Conversions\nx,a,200,10\ny,b,100,20", [0.05, 0.2]),
        ("country,variant,users,orders\nfr,a,150,5\nfr,b,100,20\nde,a,50,5", [0.05, 0.2]),
        ('variant,"Seen, once",orders\na,200,10\nb,100,20', [0.05, 0.2]),
        ("userid,version,rounds,retention_1\n1,a,3,False\n2,b,38,True\n3,a,0,True", [0.5, 1]),
        ("Variant,Clicks,Views,Clicks\na,10,200,1\nb,20,100,2", [0.05, 0.2]),
        ("id,type,slug\n8,code,k8s\n5,code,qft", None),
        ('"act","prompt"\n"Poet","Write, in verse."\n"Chef","Cook."', None),
    ],
)
def test_the_option_that_an_error_shows_settles_it(text, means):
    message = refusal(saved(text))
    [option] = shlex.split(message.partition("--columns ")[2])
    [table] = read_arms("table.csv", titles_by_role(option))
    assert len(table.names) == 2
    assert means is None or table.means == means


def test_numbers_that_are_not_read_are_pointed_out():
    [table] = read_arms(saved("test_group,Paid rate\na,0.1\nb,0.2"))
    assert table.means is None
    assert "--columns 'mean=Paid rate'" in table.reading


def test_columns_on_the_command_line():
    text = "Seite;Besucher;Käufe\nalt;200;10\nneu;100;90"
    arguments = "simulate", "--arms", saved(text), "--runs", 1, "--horizon", 500
    assert "The columns are 'Seite', 'Besucher', 'Käufe'" in cli(*arguments, status=2).stderr
    assert cli_json(*arguments, "--columns", "arm=seite,trials=Besucher,successes=Käufe")[0].best_found == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"arms": "Variant"}, "no role 'arms'"),
        ({"arm": "Varient"}, "there is no column 'Varient' for arm. The columns are 'Variant'"),
        ({"trials": "Visitors", "successes": "Visitors"}, "two roles"),
        ({"case": "Visitors", "trials": "", "successes": ""}, "nothing reads it as case"),
        ({"per": "Visitors", "trials": "", "successes": ""}, "nothing reads it as per"),
    ],
)
def test_columns_that_cannot_apply_are_refused(columns, message):
    assert message in refusal(saved(USUAL), columns)


def test_a_column_that_nothing_reads_can_be_repeated_or_empty():
    text = (
        "arm,Objective,successes,trials,Objective,,note\nbanner,clicks,12,900,Traffic,x,\nvideo,clicks,20,950,Leads,,"
    )
    [table] = read_arms(saved(text))
    assert counts(table) == {"banner": (12, 900), "video": (20, 950)}
    assert "Objective" not in table.columns


def test_beside_a_reward_function_other_columns_are_only_its_own():
    [table] = read_arms(saved("arm,views,clicks,orders\na,1,2,3"), real=True)
    assert (table.means, table.columns) == (None, {"views": ["1"], "clicks": ["2"], "orders": ["3"]})


@pytest.mark.parametrize(
    "source",
    [
        lambda: ROWS,
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(ROWS).groupby("Variant", sort=False).sum(),
        lambda: pl.DataFrame(ROWS),
        lambda: saved("".join(json.dumps(row) + "\r\n\r\n" for row in ROWS), "table.jsonl", "utf-8-sig"),
        lambda: saved(json.dumps(ROWS, indent=2), "table.json"),
        lambda: workbook(Data=[["Test, May"], [], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)]),
        lambda: workbook(Notes=[["Ask", "Kim"], ["about", "it"]], Data=[[*ROWS[0]], *([*r.values()] for r in ROWS)]),
    ],
)
def test_every_format_gives_the_same_table(source):
    assert counts(read_arms(source())[0]) == COUNTS


def test_stored_numbers_are_never_ambiguous():
    rows = [["arm", "successes", "trials"], [7, 1.125, 2.125]]
    assert counts(read_arms(workbook(Data=rows))[0]) == {"7": (1.125, 2.125)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: pd.DataFrame({"arm": ["a", "b"], "mean": [0.1, None]}), "row 2, column 'mean': the cell is empty"),
        (lambda: pd.DataFrame({"arm": ["a"], "mean": [np.inf]}), "'inf' is not a finite number"),
        (lambda: pd.DataFrame({"old": [0.1], "new": [0.2]}), "no column is named arm"),
        (lambda: [{"arm": "a"}, "b"], "row 2: 'b' is not an object"),
        (lambda: saved('{"arm": "a"}\n{"arm": "b",}', "t.jsonl"), "line 2: not valid JSON"),
        (lambda: saved('{"arm": "a", "arm": "b"}', "t.jsonl"), "the same key twice"),
        (lambda: saved('{"arm": "\\ud83d"}', "t.jsonl"), "half of a Unicode character"),
        (lambda: saved("[" * 100_000, "t.jsonl"), "not valid JSON"),
        (lambda: saved('```json\n{"arm": "a"}\n```', "t.jsonl"), "line 1: not valid JSON at '```json'"),
        (lambda: saved('{"arm":\xa0"a"}', "t.jsonl"), "not valid JSON at '\\xa0"),
        (lambda: saved('{"arm": "a"}\r{"arm": "b",}', "t.jsonl"), "line 2: not valid JSON"),
        (lambda: saved('{"arm": "a", "mean": NaN}', "t.jsonl"), "column 'mean': the cell is NaN"),
        (lambda: saved("arm\na\nb\0c"), "line 3: has a NUL character"),
        (lambda: saved("", "t.jsonl"), "is empty"),
        (lambda: saved("", "t.xlsx"), "is empty"),
        (lambda: saved(USUAL, "t.xlsx"), "is not a workbook"),
        (lambda: workbook(Data=[]), "is empty"),
        (lambda: workbook(Data=[["arm", "mean"], [], ["a", "#DIV/0!"]]), "row 3, column 'mean': '#DIV/0!' is not"),
    ],
)
def test_faults_of_other_formats_are_named(source, message):
    assert message in refusal(source())


def test_a_spec_may_have_any_line_ends():
    spec = saved("horizon = 200\rruns = 1\r[arms]\ra = 0.1\rb = 0.9\r", "spec.toml")
    assert brigand.simulate(spec).best_found == 1


def test_a_workbook_that_unpacks_past_the_limit_is_refused_unread(monkeypatch):
    with zipfile.ZipFile(workbook(Data=[["arm"], ["a"]]), "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/media/large.bin", bytes(200_000))
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100_000)
    assert "unpacked, it is larger than the limit" in refusal("table.xlsx")
    wide = workbook(Data=[["arm"], *({1: "a", 16_000: "b"} for _ in range(10))])
    assert "as text, it is larger than the limit" in refusal(wide)


def test_frames_and_names_as_options():
    frame = pd.DataFrame({"arm": ["a", "b"], "mean": [0.1, 0.9]})
    assert brigand.simulate(arms=frame, horizon=200, runs=1).best_found == 1
    Path("rewards.py").write_text("def score(arm, pull):\n    return {'a': 0, 'b c': 1, 'd': 0}[arm]")
    assert cli_json("run", "--arms", "a, b c,d", "--reward-fn", "rewards:score", "--budget", 30)[0].best_arm == "b c"
    assert "cannot be read" in cli("run", "--arms", "May, June.csv", status=2).stderr
    assert "give the table" in cli("run", "--columns", "arm=Name", status=2).stderr


def test_numbers_and_enum_members_name_arms(server):
    sizes = enum.Enum("Size", "SMALL LARGE")
    assert brigand.simulate(arms={1: 0.1, sizes.LARGE: 0.9}, horizon=200, runs=1).best_found == 1
    server.admin.create("sizes", algorithm="pooled", arms=sizes)
    assert list(server.admin.status("sizes").pulls) == ["SMALL", "LARGE"]
    with pytest.raises(InputError, match="the same name"):
        brigand.simulate(arms={1: 0.1, "1": 0.9})


def test_json_lines_reach_the_reward_function():
    text = '{"name": "terse", "prompt": "One word."}\n{"name": "careful", "prompt": "Think first.", "stop": ["."]}\n'
    [table] = read_arms(saved(text, "prompts.jsonl"))
    assert (table.names, table.means) == (["terse", "careful"], None)
    assert table.columns == {"prompt": ["One word.", "Think first."], "stop": ["", '["."]']}


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["Старая кнопка", "Новая кнопка"]),
        ("cp1251", ["\N{CYRILLIC CAPITAL LETTER A}", "Б"]),
        ("shift_jis", ["旧ボタン", "新ボタン"]),
        ("shift_jis", ["見出し", "本文"]),
        ("gbk", ["旧", "新"]),
        ("cp1250", ["Łódź", "Kraków"]),
        ("cp1253", ["Παλιό", "Νέο"]),
        ("cp1254", ["Kırmızı", "Mavi"]),  # noqa: RUF001
    ],
)
def test_other_code_pages_are_refused_and_never_garbled(encoding, names):
    text = "arm;mean\n" + "".join(f"{name};0,04\n" for name in names)
    assert "save it as UTF-8" in refusal(saved(text, encoding=encoding))


def test_names_that_differ_only_in_unicode_form_are_one_arm():
    text = "task,arm,successes,trials\nmay,caf\xe9,60,1000\nmay,tea,40,1000\njune,cafe\u0301,55,1000\njune,tea,39,1000"
    cli("family", "import", "menu", saved(text))
    [family] = cli_json("family", "show", "menu")
    assert (family.tasks, sorted(family.priors)) == (2, ["caf\xe9", "tea"])
    assert "is already on line 2" in refusal(saved("arm\ncaf\xe9\ncafe\u0301"))
    assert read_arms(saved("arm,clicked\na b,1\na\xa0b,0"))[0].means == [0.5]


def test_recorded_results_with_failed_calls_and_escaped_text():
    rows = [
        ["arm", "case", "reward", "agent", "seconds", "error"],
        ["'=b", "'-1", None, "agent-1", 0.5, "'=Timeout,\nagain"],
        ["dead", "q3", None, "agent-1", 0.5, "KeyError"],
        ["a", "q2", -1.5, "agent-1", 0.5, ""],
        ["'=b", "'-1", 1, "agent-1", 0.5, ""],
        ["'=b", "q2", None, "agent-1", 0.5, "Timeout"],
        ["a", "q2", -0.5, "agent-1", 0.5, ""],
        ["a", "'-1", 4, "agent-1", 0.5, ""],
    ]
    with Path("calls.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    [table] = read_arms("calls.csv")
    assert (table.names, table.means, table.recorded.cases) == (["=b", "a"], [1, 1.5], ["-1", "q2"])
    np.testing.assert_equal(table.recorded.matrix(), [[1, np.nan], [4, -1]])
    assert "3 of 7 rows have no reward, and count as failed calls; left out 'dead', with no reward" in table.reading


def test_each_task_has_its_own_recorded_results():
    tables = read_arms(saved("task,model,example,score\nx,a,1,.1\ny,b,2,.2\ny,a,3,.3\nx,b,1,.4\ny,a,2,.5\nx,a,4,.6"))
    assert [(table.names, table.recorded.cases) for table in tables] == [
        (["a", "b"], ["1", "4"]),
        (["b", "a"], ["2", "3"]),
    ]
    np.testing.assert_equal(tables[1].recorded.matrix(), [[0.2, np.nan], [0.5, 0.3]])


@pytest.mark.parametrize(
    ("text", "cases"),
    [
        ('question,answer\n"1,\n2", 3\nx,\n', [{"question": "1,\n2", "answer": " 3"}, {"question": "x", "answer": ""}]),
        ("Quiz;\n\nq;a\nWho, me?;you\n", [{"q": "Who, me?", "a": "you"}]),
        ("sep=;\nq;a\nname;clicks\n", [{"q": "name", "a": "clicks"}]),
        ("q\nWho, me?\nWhy; how\nNo", [{"q": "Who, me?"}, {"q": "Why; how"}, {"q": "No"}]),
        (",q\n0,Who\n", [{"q": "Who"}]),
    ],
)
def test_cases_are_rows_as_typed(text, cases):
    assert read_cases(saved(text)) == cases


def test_cases_of_other_kinds_keep_their_values():
    cases = [{"n": 1, "text": "a"}, {"n": 2, "text": None}]
    assert read_cases(saved("\n".join(map(json.dumps, cases)), "cases.jsonl")) == cases
    assert read_cases(pd.DataFrame(cases)) == read_cases(pl.DataFrame(cases)) == cases
    assert read_cases(range(2)) == [0, 1]
    with pytest.raises(InputError, match="no cases"):
        read_cases([])
    with pytest.raises(InputError, match="line 3: the row does not fit"):
        read_cases(saved("q,a\nx,y\nWho, me?,you\nx,y"))


@given(st.permutations([(day, arm, 10 + day, day * len(arm)) for day in range(4) for arm in ("a", "bb")]))
@settings(max_examples=20)
def test_the_order_of_rows_changes_no_count(rows):
    [table] = read_arms([dict(zip(("day", "arm", "trials", "successes"), row, strict=True)) for row in rows])
    assert counts(table) == {"a": (6, 46), "bb": (12, 46)}


CELLS = st.sampled_from(["a", " b", "", " ", "1", "0.5", "1e3", "nan", '"a"', '"x,\n""y"', '"', '"a"b', 'a"b', "```"])


@given(st.lists(st.lists(CELLS, min_size=2, max_size=4) | st.tuples(CELLS, CELLS, CELLS) | st.just([]), max_size=4))
@settings(max_examples=400)
def test_the_quick_parser_agrees_with_the_careful_one(rows):
    saved('Title "1\n"arm",case,reward\na,1,1\n' + "\n".join(map(",".join, rows)))

    def outcome():
        try:
            [table] = read_arms("table.csv")
        except InputError as error:
            return str(error)
        return table.names, table.means, table.recorded.cases, table.recorded.matrix()

    with pytest.MonkeyPatch.context() as patch:
        # Or the rows that are read to find the header would catch every fault.
        patch.setattr(DelimitedSheet, "_first_rows", [(3, ["a", "1", "1"])])
        quick = outcome()
        patch.setattr(DelimitedSheet, "prefetch", lambda *_: None)
        np.testing.assert_equal(quick, outcome())
