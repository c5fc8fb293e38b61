"""Text as people and spreadsheets save it gives the clean file's table, or an error that names the cause."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from torchid.io import read
from torchid.io.table import ReadOptions

FEATURES = ["length", "width", "mass"]
VALUES = (np.random.default_rng(0).normal(size=(30, 3)) * [1, 10, 300]).round(4)
SPECIES = ["oak tree", "ash", "elm"] * 10
PLANTS = pd.DataFrame(VALUES, columns=FEATURES).assign(species=SPECIES)
CLEAN = PLANTS.to_csv(index=False)
LINES = CLEAN.splitlines(keepends=True)
BARE = PLANTS[FEATURES]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def parse(content, name="table.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(folder / name, **options)

    return parse


def with_cell(text, row=5, column="width"):
    frame = PLANTS.astype(object)
    frame.loc[row, column] = text
    return frame.to_csv(index=False)


SAME = {
    "clean": CLEAN,
    "semicolons": PLANTS.to_csv(index=False, sep=";"),
    "decimal commas": PLANTS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": PLANTS.to_csv(index=False, decimal=","),
    "tabs and decimal commas": PLANTS.to_csv(index=False, sep="\t", decimal=","),
    "bars": PLANTS.to_csv(index=False, sep="|"),
    "spaces": PLANTS.to_csv(index=False, sep=" "),
    "padded": CLEAN.replace(",", " , "),
    "all quoted": PLANTS.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "title": "Plants of 2024\n\n" + CLEAN,
    "padded title": "Plants,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "title in brackets": "[2024] plants\n" + CLEAN,
    "title of two lines": '"Plants\nof 2024",,,\n' + CLEAN,
    "units": "".join([LINES[0], "cm,cm,g,\n", *LINES[1:]]),
    "empty rows": "".join(["\n", *LINES[:9], "\n,,,\n", *LINES[9:], ",,,\n\n"]),
    "repeated header": "".join([*LINES[:9], LINES[0], *LINES[9:]]),
    "footnote": CLEAN + "\nSource: the greenhouse\n",
    "totals": CLEAN + f"{','.join(map(str, VALUES.sum(0)))},Total\n",
    "trailing tabs": PLANTS.to_csv(index=False, sep="\t").replace("\n", "\t\t\n"),
    "trailing commas under the header": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "saved index": PLANTS.to_csv(),
    "saved index, filtered and shuffled": PLANTS.set_axis(np.arange(30) * 7 % 31 * 3).to_csv(),
    "index saved twice": PLANTS.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "counter last": PLANTS.assign(n=range(1, 31)).to_csv(index=False),
    "identifiers": PLANTS.assign(plant_id=np.arange(30) * 7 % 31 * 13).to_csv(index=False),
    "row names as R writes them": PLANTS.rename("p{}".format).to_csv(index_label=False, sep=" "),
    "dates with dots": PLANTS.assign(day=[f"{i + 1:02}.01.2024" for i in range(30)]).to_csv(
        sep=";", decimal=","
    ),
    "excel's separator line": "sep=;\n" + PLANTS.to_csv(index=False, sep=";"),
    "spaces under a title": "Plants of 2024\n" + PLANTS.to_csv(index=False, sep=" "),
    "aligned": PLANTS.assign(species=[f'"{name}"' for name in SPECIES]).to_string(),
    "semicolons inside cells": PLANTS.assign(taxon=[f"k1;p{i};c3" for i in range(30)]).to_csv(index=False),
    "a step that restarts": PLANTS.assign(step=[*range(0, 150, 10)] * 2).to_csv(index=False),
    "a nameless clock": PLANTS.assign(q=[*range(15)] * 2).to_csv(index=False),
    "time": PLANTS.assign(**{"Time (s)": np.arange(30) / 50}).to_csv(index=False),
    "a continuous target": PLANTS.assign(target=VALUES.sum(1)).to_csv(index=False),
    "a cell of two lines": PLANTS.assign(remark=["tall,\nold", "\n", "", "", "", ""] * 5).to_csv(index=False),
    "a stray quotation mark": CLEAN.replace("\n", ",x\n").replace("ash,x", 'ash,"y', 1),
    "savetxt header": "# " + CLEAN,
    "minus signs": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_of_one_table(parse, form):
    table = parse(SAME[form])
    np.testing.assert_allclose(table.values, VALUES, rtol=1e-14)
    assert table.columns == FEATURES
    assert table.labels.tolist() == SPECIES


@pytest.mark.parametrize("sep", [",", ";", "\t", " "])
@pytest.mark.parametrize("header", [False, ["0", "1", "2"], ["2019", "2020", "2021"]])
@pytest.mark.parametrize("index", [False, True])
def test_no_header_or_one_of_numbers(parse, sep, header, index):
    table = parse(BARE.to_csv(sep=sep, header=header, index=index))
    np.testing.assert_allclose(table.values, VALUES, rtol=1e-14)
    assert any("--no-header" in note for note in table.notes) == bool(header)


def test_labels_keep_their_spelling(parse):
    spellings = ["NA", "007", "None"] * 10
    assert parse(BARE.assign(code=spellings).to_csv(), label="code").labels.tolist() == spellings


def test_labels_that_are_spelled_alike_are_pointed_out(parse):
    assert parse(CLEAN).notes == []
    assert "elm, Elm." in parse(with_cell("Elm.", column="species")).notes[0]


def test_the_user_settles_a_first_row_of_numbers(parse):
    assert len(parse("0,1,2\n" + BARE.to_csv(header=False, index=False), header=False).values) == 31
    assert len(parse(BARE.to_csv(header=False, index=False), header=True).values) == 29


def test_gzip_and_named_encodings(parse):
    np.testing.assert_allclose(parse(gzip.compress(CLEAN.encode()), "t.csv.gz").values, VALUES)
    for encoding in ("cp1252", "utf-16"):
        text = CLEAN.replace("ash", "frêne").encode(encoding)
        assert parse(text, encoding=encoding).labels[1] == "frêne"
        assert parse(text).labels[1] == "frêne"
    odd = CLEAN.replace("-", "\u2212").replace("ash", "frêne")
    assert (parse(odd).labels[1], parse(odd).notes) == ("frêne", [])
    assert parse(CLEAN.replace("ash", "“x” €5").encode("cp1252")).labels[1] == "“x” €5"
    russian = CLEAN.replace("ash", "ясень").encode("cp1251")
    assert parse(russian, encoding="cp1251").labels[1] == "ясень"


@pytest.mark.parametrize("cell", ["about 3", "#DIV/0!", "1,234.5", "12%", "inf", "?"])
def test_one_bad_cell_is_named_and_can_become_a_gap(parse, cell):
    with pytest.raises(ValueError, match="Row 7, column 'width'") as error:
        parse(with_cell(cell))
    assert repr(cell) in str(error.value)
    assert np.argwhere(np.isnan(parse(with_cell(cell), missing=[cell]).values)).tolist() == [[5, 1]]
    assert parse(with_cell(cell), exclude=["width"]).columns == ["length", "mass"]


def test_a_bad_cell_far_down_a_file_of_decimal_commas(parse):
    text = "a;b\n" + "0,25;1,5\n" * 300_000 + "?;2,5\n"
    with pytest.raises(ValueError, match=r"Row 300002, column 'a' holds '\?'.*1 such cell"):
        parse(text)


@pytest.mark.parametrize("cell", ["", "NA", "nan", "#N/A"])
def test_gaps(parse, cell):
    assert np.argwhere(np.isnan(parse(with_cell(cell, row=0)).values)).tolist() == [[0, 1]]


def test_first_rows_with_many_gaps_are_data(parse):
    table = parse("1.5,,\n" + BARE.to_csv(header=False, index=False))
    assert table.values.shape == (31, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (LINES[0], "no numbers"),
        ("a;b\n1,234;5,678\n2,345;6,789\n", "decimal mark or a thousands separator"),
        ("x\n1,5\n2,25\n3,5\n", "decimal commas"),
        ("".join([*LINES[:9], "1,2,3,4,5\n", *LINES[9:]]), "Row 10 has 5 cells"),
        (CLEAN + "".join(LINES[1:]) * 9 + "1,2,3,4,5,6,7\n", "line 302"),
        ("1.5 2 3\n4 5.5 6\n7 8\n1 2 3.5\n", "Row 3 has 2 cells"),
        (BARE.assign(mass=[f"${v:,.2f}" for v in VALUES[:, 2]]).to_csv(index=False), "column 'mass'"),
    ],
    ids=[
        "empty",
        "header only",
        "ambiguous",
        "one column",
        "long row",
        "late long row",
        "short row",
        "money",
    ],
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_a_counter_is_reported_and_can_be_asked_for(parse):
    text = BARE.assign(time=range(30)).to_csv(index=False)
    assert parse(text).unused == {"time": "a row counter or identifier"}
    assert parse(text, columns=["*"]).columns == [*FEATURES, "time"]


def test_measurements_are_not_taken_for_counters(parse):
    prices = np.sort(np.random.default_rng(0).choice(900, 30, replace=False))
    table = parse(
        pd.DataFrame({"price": prices}).join(BARE).assign(sold=[True, False] * 15).to_csv(index=False)
    )
    assert table.columns == ["price", *FEATURES, "sold"]
    assert table.values[:2, -1].tolist() == [1, 0]
    grid = pd.DataFrame([(x, y, np.sin(x + y)) for y in range(20) for x in range(20)], columns=[*"xyz"])
    assert parse(grid.to_csv(index=False)).columns == [*"xyz"]


def test_a_label_of_many_classes_is_no_feature(parse):
    frame = pd.concat([BARE] * 10).assign(label=np.arange(300) * 37 % 100)
    table = parse(frame.to_csv(index=False))
    assert (table.columns, table.labels.nunique()) == (FEATURES, 100)


@pytest.mark.parametrize("first_line", ["", "30 3\n"])
def test_word_vectors_lose_no_word(parse, first_line):
    words = [
        '"',
        ",",
        '"the',
        "NA",
        "1990",
        "#",
        'it"s',
        '"so',
        "'",
        ";",
        *(f"w{i}" for i in range(18)),
        "total",
        '"end',
    ]
    table = parse(
        first_line + "".join(f"{w} {a} {b} {c} \n" for w, (a, b, c) in zip(words, VALUES, strict=True))
    )
    np.testing.assert_allclose(table.values, VALUES)
    assert table.names.tolist() == words


def test_plumed_is_read_without_its_time_and_with_its_periods(parse):
    header = "#! FIELDS time length width mass\n#! SET min_width -pi\n#! SET max_width pi\n"
    lines = [f" {i % 4 / 50} {a} {b} {c}\n" for i, (a, b, c) in enumerate(VALUES)]
    table = parse("".join([header, *lines[:12], header, *lines[12:]]), "COLVAR")
    np.testing.assert_allclose(table.values, VALUES)
    assert (table.columns, list(table.unused), table.periods) == (FEATURES, ["time"], {"width": 2 * np.pi})
    with pytest.raises(ValueError, match="different columns"):
        parse("".join([header, *lines, "#! FIELDS time a b c\n", *lines]), "COLVAR")


def test_gromacs_is_read_without_its_time(parse):
    table = parse(
        '# gmx\n@ title "a b"\n' + "".join(f"{i / 2} {a} {b} {c}\n" for i, (a, b, c) in enumerate(VALUES)),
        "a.xvg",
    )
    np.testing.assert_allclose(table.values, VALUES)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("probes", [FEATURES, [7896736, 7896741, 7896790]])
def test_a_geo_series_matrix_gives_its_table_and_describes_its_samples(parse, transpose, probes):
    samples = [f"GSM{i}" for i in range(30)]
    text = '!Series_title\t"Trees"\n!Series_pubmed_id\t"123"\n\n!Sample_taxid_ch1' + '\t"9606"' * 30
    text += "\n!Sample_characteristics_ch1" + "".join(f'\t"tree: {name}"' for name in SPECIES)
    table = pd.DataFrame(VALUES.T, pd.Index(probes, name="ID_REF"), samples)
    text += "\n!series_matrix_table_begin\n" + table.to_csv(sep="\t", quoting=csv.QUOTE_NONNUMERIC)
    table = parse(text + "!series_matrix_table_end\n", "GSE1_series_matrix.txt", transpose=transpose)
    np.testing.assert_allclose(table.values, VALUES)
    assert (table.columns, table.names.tolist()) == (list(map(str, probes)), samples)
    assert table.labels.tolist() == SPECIES


def test_a_sample_sheet_is_joined_by_name_and_tells_what_did_not_match(parse, tmp_path):
    text, sheet = BARE.rename("p{}".format).to_csv(), tmp_path / "sheet.csv"
    rows = pd.DataFrame({"site": SPECIES, "plant": [f"p{i}" for i in range(30)], "age": range(30)})
    rows.replace("p7", "p77")[::-1].to_csv(sheet, sep=";", index=False)
    table = parse(text, metadata=sheet, label="site")
    assert table.labels.tolist() == [*SPECIES[:7], None, *SPECIES[8:]]
    assert (table.columns, table.annotations["age"][9]) == (FEATURES, "9")
    assert [note[-6:] for note in table.notes] == [t[-6:] for t in ("point: p7.", "sheet: p77.")]
    for bad, cause in [(rows.replace("p7", "p8"), "'p8' in several rows"), (rows[["site"]], "None of its")]:
        bad.to_csv(sheet, index=False)
        with pytest.raises(ValueError, match=cause):
            parse(text, metadata=sheet)
    assert parse(BARE.to_csv(index=False), metadata=sheet).labels.tolist() == SPECIES


def test_no_gene_of_a_short_wide_table_of_counts_is_lost(parse):
    counts = np.random.default_rng(0).poisson(8, (6, 3000))
    assert any(np.ptp(column) == 5 == len(set(column)) - 1 for column in counts.T)
    np.testing.assert_array_equal(parse(pd.DataFrame(counts).add_prefix("g").to_csv()).values, counts)


def test_counts_are_features_and_a_column_of_classes_is_not(parse):
    counts = pd.DataFrame(np.random.default_rng(0).integers(0, 4, (30, 4)), columns=[*"abc", "target"])
    table = parse(counts.to_csv(index=False))
    assert (table.columns, table.labels.tolist()) == ([*"abc"], list(map(str, counts["target"])))
    assert parse(counts.to_csv(index=False), label="b").columns == ["a", "c"]


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"columns": ["length,mass"]}, ["length", "mass"]),
        ({"columns": ["2:3"]}, ["width", "mass"]),
        ({"columns": [":width"]}, ["length", "width"]),
        ({"columns": ["*th"], "exclude": ["1"]}, ["width"]),
    ],
)
def test_choice_of_columns(parse, options, columns):
    table = parse(CLEAN, **options)
    assert table.columns == columns
    np.testing.assert_allclose(table.values, PLANTS[columns])


@pytest.mark.parametrize("options", [{"columns": ["girth"]}, {"label": "girth"}, {"exclude": ["9"]}])
def test_an_unknown_column_lists_the_known_ones(parse, options):
    with pytest.raises(ValueError, match=r"no column .* length, width, mass, species"):
        parse(CLEAN, **options)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_transposed_table_with_a_row_of_labels(parse, style):
    names = [f"plant {i}" for i in range(30)]
    text = BARE.set_axis(names).T.to_csv(**style) + style.get("sep", ",").join(["species", *SPECIES])
    table = parse(text, transpose=True)
    np.testing.assert_allclose(table.values, VALUES)
    assert (table.columns, table.names.tolist(), table.labels.tolist()) == (FEATURES, names, SPECIES)


WORDS = st.text("abcé $=;,|\t'\"#<", min_size=1, max_size=8).map(lambda word: f"w{word}z")


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(12, 40), st.integers(2, 6)),
    style=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")]),
    classes=st.lists(WORDS, min_size=2, max_size=3, unique=True),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_any_layout_gives_back_the_numbers(parse, seed, shape, style, classes, flags):
    header, index, title, labelled, gaps = flags
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) * 10.0 ** rng.integers(-6, 6, shape[1])
    if gaps:
        values[rng.integers(shape[0], size=3), 1] = np.nan
    frame = pd.DataFrame(values).add_prefix("gene ")
    labels = [classes[i % len(classes)] for i in range(shape[0])]
    if labelled:
        frame.insert(rng.integers(shape[1] + 1), "kind", labels)
    text = frame.to_csv(sep=style[0], decimal=style[1], header=header, index=index)
    table = parse("A title\n\n" * title + text)
    np.testing.assert_allclose(table.values, values, rtol=1e-11)
    assert (table.labels.tolist() if labelled else table.labels) == (labels if labelled else None)


CELLS = st.sampled_from(
    ["", "1", "2", "0", "-3.5", "1,5", "1,234", "1e9", "inf", "NA", "a", "id", "Total", '"', "#"]
)


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(CELLS, max_size=5), max_size=8),
    sep=st.sampled_from(",;\t "),
    transpose=st.booleans(),
    label=st.sampled_from([None, None, "1", "a"]),
)
def test_any_cells_give_a_consistent_table_or_an_error_of_ours(rows, sep, transpose, label):
    # Below `read`, whose last resort would hide a crash.
    from torchid.io.columns import from_frame
    from torchid.io.delimited import read_delimited

    text = "".join(sep.join(row) + "\n" for row in rows)
    try:
        table = from_frame(*read_delimited(text, ReadOptions(transpose=transpose, label=label)))
    except pd.errors.ParserError:
        return
    except ValueError as error:
        raised_in = error.__traceback__
        while raised_in.tb_next:
            raised_in = raised_in.tb_next
        assert "torchid" in raised_in.tb_frame.f_globals["__name__"], error  # noqa: PT017
        assert str(error).endswith("."), error  # noqa: PT017
        return
    assert table.values.shape == (len(table.rows), len(table.columns))
    assert table.values.size
    assert not np.isinf(table.values).any()
    assert all(column is None or len(column) == len(table.rows) for column in (table.names, table.labels))


@pytest.mark.parametrize(
    ("name", "shape", "label"),
    [
        ("2gaussians_in_2d.npy", (100, 2), None),
        ("Data_Gottgens.txt", (1656, 3), "LABEL"),
        ("Fig1_mobius.dat", (20000, 3), None),
        ("bladder.npz", (40, 3036), "labels"),
        ("breast_vdxs.npz", (150, 966), "er"),
        ("guo2010.txt", (442, 48), None),
        ("loop_branch.data", (402, 3), None),
        ("tissues.npz", (102, 10387), "labels"),
        ("tree23.data", (492, 3), None),
        ("tree23_noise_50percents.data", (984, 3), None),
    ],
)
def test_public_data(data_dir, name, shape, label):
    table = read(data_dir / name)
    assert (table.values.shape, getattr(table.labels, "name", None)) == (shape, label)
