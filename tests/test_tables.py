import pytest

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.spec.tables.arms import ArmsTable, read_arms
from brigand.common.spec.tables.text import read_text


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arms.csv"


@pytest.fixture
def read(path):
    def write_and_read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_arms(path)

    return write_and_read


def test_means_and_sds(read):
    columns = {"Mean": ["-1.5", "2e3"], "sd": ["0", "1"]}
    assert read("arm, Mean ,sd\na,-1.5,0\nb,2e3,1\n") == [ArmsTable(["a", "b"], [-1.5, 2000], [0, 1], columns=columns)]


def test_tasks_come_in_order_of_first_appearance(read):
    assert read("task,arm,successes,trials\nz,a,1,4\ny,a,0,2\nz,b,5,5\n") == [
        ArmsTable(["a", "b"], [0.25, 1], None, [1, 5], [4, 5], {"successes": ["1", "5"], "trials": ["4", "5"]}, "z"),
        ArmsTable(["a"], [0], None, [0], [2], {"successes": ["0"], "trials": ["2"]}, "y"),
    ]


def test_mean_comes_before_counts(read):
    [both] = read("arm,mean,successes,trials\na,0.3,1,4\n")
    assert (both.means, both.successes) == ([0.3], [1])
    assert read("arm,mean,trials\na,0.3,many\n")[0].trials is None


def test_extra_columns_are_kept_as_typed(read):
    long = "x" * 200_000
    assert read(f'arm,Prompt\r\na,"Say ""hi"",\r\n\r\nthen; stop"\r\nb, 007 \r\nc,\r\nd,{long}') == [
        ArmsTable(["a", "b", "c", "d"], columns={"Prompt": ['Say "hi",\n\nthen; stop', " 007 ", "", long]})
    ]


def test_names_are_kept_as_typed(read):
    names = ["007", "NA", "1,5", "Wait; what, now?", '27" screen', "日本語", "مرحبا", "🎉", "arm", "Total"]
    assert read("arm\n" + "".join(f" {name} \n" for name in names)) == [ArmsTable(names)]


@pytest.mark.parametrize(
    "text",
    [
        "arm;mean\na;0,007\nb;0,5",
        "arm\tmean\ra\t.007\rb\t0.5\r",
        "sep=;\r\narm;mean\r\na;0,7 %\r\nb;50%\r\n",
        ' MEAN , Arm\n0.7%, "a"\n"0,5", b\n',
        'Arm\n"Results, by arm\n,\narm,mean,,\n\na,0.007,,\n , ,,\nb,0.5\n\n',
        ",arm,mean\n0,a,7e-3\n1,b,0.5,\n",
        "```csv\narm,mean\na,0.007\nb,0.5\n```\n",
    ],
)
def test_every_layout_gives_the_same_table(read, text):
    [table] = read(text)
    assert (table.names, table.means) == (["a", "b"], [0.007, 0.5])


@pytest.mark.parametrize(
    "name", ["é", "Straße €5", "“Hi” – so…", "Ääni à l\u2019été, ñ¿¡©®™±", "Größe", "AÇÃO", "coding: cp1252 é"]
)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "cp1252"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_encodings(read, path, name, mark, encoding):
    assert read(f"{mark}arm\n{name}\n", encoding) == [ArmsTable([name])]
    assert read_text(path) == f"arm\n{name}\n"


@pytest.mark.parametrize(
    ("text", "means"),
    [
        ("arm,mean\na,1.234", [1.234]),
        ("arm;mean\na;1,234\nb;0,5", [1.234, 0.5]),
        ("arm;mean\na;1.234\nb;2.000,5", [1234, 2000.5]),
        ("arm;mean;sd\na;1.234;0.5", [1.234]),
        ("arm;mean\na;4,125%\nb;−2", [0.04125, -2]),
        ("arm;mean\na;1\u202f234,5\nb;1'234\nc;1,23,456", [1234.5, 1234, 123456]),
        ('arm,successes,trials\na,"1,000","4,000"', [0.25]),
        ("arm;successes;trials\na;500;2.000", [0.25]),
        ("arm,successes,trials\na,1.125,4.5", [0.25]),
    ],
)
def test_numbers(read, text, means):
    assert read(text)[0].means == means


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arm;mean\na;1,234", "line 2, column 'mean': '1,234' is ambiguous; write 1234 for thousands or 1,2340"),
        ('arm,mean\na,"1,234"', "'1,234' is ambiguous"),
        ("arm;mean\na;0.5\nb;0,5\nc;1.234", "line 4, column 'mean': '1.234' is ambiguous"),
        ("arm,successes,trials\na,1,6.642", "column 'trials': '6.642' is ambiguous"),
        ("arm;successes;trials\na;1,125;2000", "column 'successes': '1,125' is ambiguous"),
        ('Title\narm,note\na,"x\ny"\n\n a ,z', "line 6, column 'arm': 'a' is already on line 3"),
        ("arm,successes,trials\na,5,4", "line 2, column 'successes': '5' is not between 0 and the 4 trials"),
        ("arm,successes,trials\na,-1,4", "'-1' is not between"),
        ("arm,successes,trials\na,0,0", "line 2, column 'trials': '0' gives no rate"),
        ("arm,successes,trials\na,5%,40", "'5%' is a percentage"),
        ("arm,successes,trials\na,1,4\nb,1,4\nTotal,2,9", "line 4, column 'arm': 'Total' looks like a row of totals"),
        ("arm,mean,sd\na,1,-1", "line 2, column 'sd': '-1' is negative"),
        ("arm,mean\na, ", "line 2, column 'mean': the cell is empty"),
        ("arm,mean\n,1", "line 2, column 'arm': the cell is empty"),
        ("task,arm\n,a", "line 2, column 'task': the cell is empty"),
        *[(f"arm;mean\na;{cell}", "not a finite number") for cell in ["NaN", "inf", "1e999", "1_0", "1,234 567"]],
        ('arm,mean\na,"1\n2"', r"'1\n2' is not a finite number"),
        ("arm,successes\na,1", "line 1, column 'successes': it needs a column 'trials'"),
        ("arm,hits,trials\na,1,2", "needs a column 'successes'; add one, or give --columns successes=hits"),
        ("arm,avg,sd\na,1,2", "needs a column 'mean'"),
        ("arm,mean,Mean\na,1,2", "line 1, column 'Mean': the header names it twice"),
        ("", "line 1: no header"),
        ("a,0.5\nb,0.2", "line 1: no header"),
        ("arm,mean\n\n", "line 1: there are no rows"),
        ("arm,mean\na", "line 2: the row does not fit"),
        ("arm,mean,\na,0,5", "line 2: the row does not fit"),
        ("arm,mean,note\na,0,5,", "line 2: the row does not fit"),
        ('arm,note\na,"open\nb,x', "line 2: a quote is left open"),
        ("arm\n" + "x" * 1001, "is longer than 1,000 characters"),
        ("arm,task\na," + "x" * 101, "is longer than 100 characters"),
        ("PK\x03\x04\x14\0\0\0", "is not a text file"),
    ],
    ids=lambda value: value[:40],
)
def test_a_fault_is_named_in_one_line(read, path, text, message):
    with pytest.raises(InputError) as caught:
        read(text)
    [line] = str(caught.value).splitlines()
    assert line.startswith(str(path))
    assert message in line


def test_unreadable_files(path):
    for unreadable in (path, path.parent):
        with pytest.raises(InputError, match="cannot be read"):
            read_text(unreadable)


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 5)
    assert read("arm\na") == [ArmsTable(["a"])]
    with pytest.raises(InputError, match="larger than the limit"):
        read("arm\nab")


def test_the_arm_limit_is_for_each_task(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARMS", 2)
    text = "task,arm\nx,a\nx,b\ny,a\ny,b\n"
    assert len(read(text)) == 2
    with pytest.raises(InputError, match=r"line 6.*limit of 2 arms"):
        read(text + "y,c\n")
    with pytest.raises(InputError, match=r"line 4.*'c' is past the limit"):
        read("arm\na\nb\nc\nd")
