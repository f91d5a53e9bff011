import csv
import io
import json

import openpyxl
import pytest

from causal_edit import CausalEditError
from causal_edit.tables import decoding
from causal_edit.tables import reading as tables
from causal_edit.tables.pairs import read_pairs
from causal_edit.tables.texts import read_texts
from causal_edit.tables.writing import write_table

ROWS = [("NA", "null"), ("A young café, too", "An old café, too"), ('He said "hi"\nand left', "Old; two\nlines")]
ROWS += [(f"young {number}", f"old {number}") for number in range(5)]


def delimited(delimiter=",", header=("young", "old"), above="", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return above + text.getvalue()


def workbook():
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("My pairs",), (), (" Young", "OLD"), *ROWS[:2], (), *ROWS[2:]]:
        book.active.append(row)
    book.save(content)
    return content.getvalue()


FILES = {
    "clean.csv": lambda: delimited().encode(),
    "pasted.csv": lambda: delimited().replace("A young", "A\u00a0young").encode(),
    "accents.csv": lambda: delimited().replace("é", "e\u0301").encode(),
    "bom.csv": lambda: delimited().encode("utf-8-sig"),
    "utf16.txt": lambda: delimited("\t").encode("utf-16"),
    "bare16.csv": lambda: delimited().encode("utf-16-le"),
    "windows.csv": lambda: delimited(";").replace("\n", "\r\n").encode("cp1252"),
    "title.csv": lambda: delimited(above="My pairs,\n\n").encode(),
    "comma_title.csv": lambda: delimited(";", above="Pairs, second draft\n").encode(),
    "sep.csv": lambda: delimited(";", above="sep=;\n").encode(),
    "header.tsv": lambda: delimited("\t", (" Young ", "OLD"), rows=[ROWS[0], (), ("", ""), *ROWS[1:]]).encode(),
    "index.csv": lambda: delimited(
        header=("", "young", "old"), rows=[(n, *row) for n, row in enumerate(ROWS)]
    ).encode(),
    "lines.jsonl": lambda: "\n\n".join(json.dumps({"Young": a, "old": b}) for a, b in ROWS).encode("utf-8-sig"),
    "book.xlsx": workbook,
}


def contents(pairs):
    return pairs.classes, sorted(row.texts for row in pairs.rows)


CLEAN = contents(read_pairs(ROWS, ["young", "old"]))


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_equal_the_clean_rows(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name]())
    assert contents(read_pairs(tmp_path / name)) == CLEAN
    assert CLEAN[1] == sorted(ROWS)


SENTENCES = [(f"The young driver {n} was late.", f"The old driver {n} was late.") for n in range(40)]


@pytest.mark.parametrize("above", ["Age pairs, version 2\n\n", "Age pairs\nAuthor:,Jane Doe\n", "Draft,March 2024\n"])
def test_a_title_in_several_cells_is_not_the_header(above, tmp_path):
    (tmp_path / "pairs.csv").write_text(delimited(above=above, rows=SENTENCES))
    assert contents(read_pairs(tmp_path / "pairs.csv")) == contents(read_pairs(SENTENCES, ["young", "old"]))


@pytest.mark.parametrize("header", [("young", "old"), ("young person", "old person"), ("text 1", "text 2")])
@pytest.mark.parametrize("first", [("boy", "grandpa"), ("NA", "null")])
def test_a_short_first_row_is_not_the_header(header, first, tmp_path):
    (tmp_path / "pairs.csv").write_text(delimited(header=header, rows=[first, *SENTENCES]))
    pairs = read_pairs(tmp_path / "pairs.csv")
    assert pairs.classes == header and len(pairs.rows) == 1 + len(SENTENCES)


def test_rows_with_a_header_or_an_index_equal_the_clean_rows(tmp_path):
    import datasets
    import pandas

    frame = pandas.DataFrame(SENTENCES, columns=["young", "old"], index=range(80, 0, -2)).sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "pairs.csv", index_label="#")
    clean, rows = contents(read_pairs(frame)), frame.to_numpy().tolist()
    for data in (tmp_path / "pairs.csv", datasets.Dataset.from_pandas(frame), [("Young", "Old"), *rows]):
        assert contents(read_pairs(data)) == clean
    for data in (frame.to_numpy(), [("Young", "Old"), *rows]):
        assert contents(read_pairs(data, ["young", "old"])) == clean


@pytest.mark.parametrize("text", ["„Spaß“ dafür", "«\u00a0café\u00a0»", "“a café…”"])
def test_windows_1252_that_holds_a_valid_utf8_sequence_by_chance_is_read(text):
    assert decoding.decode_text(text.encode("cp1252"), "file") == text


@pytest.mark.parametrize("content", ["Он хороший".encode("cp1251"), "café\n".encode() + "naïve".encode("cp1252")])
def test_mixed_and_unknown_encodings_are_refused(content):
    with pytest.raises(CausalEditError, match="mixed or unknown"):
        decoding.decode_text(content, "file")


def test_python_objects_equal_the_clean_rows():
    import datasets
    import pandas

    records = [{"young": a, "old": b} for a, b in ROWS]
    frame = pandas.DataFrame(records)
    for data in (records, frame, frame.to_dict("list"), datasets.Dataset.from_list(records)):
        assert contents(read_pairs(data)) == CLEAN
    assert contents(read_pairs(frame.assign(note="x"), ["YOUNG", "old"])) == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (delimited() + "only one\n", "pairs.csv, row 10: .*'old' is missing"),
        (delimited() + "same,same\n", "row 10: .*identical"),
        (delimited() + "a,b, and c\n", "row 10: .*no column name"),
        (delimited() + '"open,b\nc,d\n', "row 10: a quote is not closed"),
        (delimited(header=("old", "Old")), "row 1: .*twice"),
        (delimited(header=("The young man left.", "The old man left.")), "no header"),
        (
            delimited(header=("id", "young", "old"), rows=[(n, *row) for n, row in enumerate(ROWS)]),
            "'id' holds no text.*--columns",
        ),
        (
            "young,old,note\n" + "".join(f"a young {n},an old {n},checked\n" for n in range(9)),
            "'note' does not look.*--columns",
        ),
        ("young,old,job\n" + "".join(f"{a},{b},driver\n" for a, b in SENTENCES), "'job' does not look"),
        ("男,女,label\n" + "".join(f"他来了{n}次,她来了{n}次,positive\n" for n in range(9)), "'label' does not look"),
        (delimited(header=("The young driver said", "The old driver said")), "no header"),
        (delimited() + "a,#REF!\n", "row 10: .*#REF!"),
        ("young,old\n", "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_wrong_is_named(text, cause, tmp_path):
    (tmp_path / "pairs.csv").write_text(text, encoding="utf-8")
    with pytest.raises(CausalEditError, match=cause):
        read_pairs(tmp_path / "pairs.csv")


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    (tmp_path / "big.csv").write_bytes(b"a" * (2**20 + 1))
    with pytest.raises(CausalEditError, match="limit of 1 MB"):
        decoding.read_bytes(tmp_path / "big.csv", limit_mb=1)


def test_kept_text_comes_as_lines_a_table_or_a_list(tmp_path):
    (tmp_path / "keep.txt").write_bytes("One, two.\r\n\r\nNA\r\n".encode("utf-16"))
    (tmp_path / "keep.csv").write_text('Text\n"One, two."\nNA\n')
    for data in (tmp_path / "keep.txt", tmp_path / "keep.csv", ["One, two.", "NA"]):
        assert [text for _, text in read_texts(data)] == ["One, two.", "NA"]


def test_kept_text_may_hold_any_punctuation_under_any_title(tmp_path):
    import pandas

    texts = ["It rained; we stayed in.", "This | that", "One, two; three."]
    (tmp_path / "a.csv").write_text("Things to keep\n" + pandas.DataFrame({"text": texts}).to_csv(index=False))
    (tmp_path / "b.tsv").write_text("\n".join(["sentence", *texts]))
    for data in (tmp_path / "a.csv", tmp_path / "b.tsv", iter(texts), pandas.Series(texts)):
        assert [text for _, text in read_texts(data)] == texts
    assert read_texts([{"text": "half \ud83d"}])[0][1] == "half \ufffd"
    with pytest.raises(CausalEditError, match="Text 2 is missing"):
        read_texts(pandas.Series(["One", None]))


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_exported_text_is_never_a_formula(name, tmp_path):
    write_table(tmp_path / name, [("text", "score"), *((text, -1.5) for text in ("=1+1", " +1", "\t@x", "-2"))])
    assert all(
        row["text"].startswith("'") and row["score"] == "-1.5" for _, row in tables.read_table(tmp_path / name).rows
    )
