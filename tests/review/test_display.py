"""The tables and the charts that the commands share."""

from rollfit.review.display.chart import Chart, ChartColumn, ChartSeries
from rollfit.review.display.table import Table, TableCell, share_cell


def test_a_table_aligns_numbers_to_the_right_and_leaves_out_a_blank_column():
    rows = [
        {"Name": "a" * 10 + "b" * 10, "Attempt": "", "Calls": 1200, "Share": share_cell(0.25)},
        {"Name": TableCell("c", aside="too"), "Attempt": "", "Calls": None, "Share": ""},
    ]
    assert Table(rows).grid(widest_cell=12) == [
        "Name          Calls  Share",
        "aaa...bbbbbb  1,200    25%",
        "c too             -",
    ]


def chart_of(*series, **options):
    columns = [ChartColumn(str(index), "") for index in range(len(series[0].values))]
    return Chart("", columns, series, **options)


def test_a_giant_value_and_a_far_limit_do_not_stretch_a_bounded_scale():
    line = ChartSeries("asked", "prompt", [100, 10**9])
    chart = chart_of(line, least_top=100, most_top=400, limits={"cap": 100, "window": 5000})
    heights = {label: y for y, label in chart.y_ticks()}
    assert list(heights) == ["0", "100", "200", "300", "400"]
    assert [y for _, y in chart.paths()[0].dots] == [heights["100"], heights["400"]]
    assert chart.limit_lines() == [(heights["100"], "cap 100")]


def test_bars_stand_on_each_other_and_the_scale_fits_their_sum():
    chart = chart_of(*(ChartSeries("", "", [tokens], "bars") for tokens in (3, 2)), least_top=1)
    heights = {label: y for y, label in chart.y_ticks()}
    upper, lower = (path.outline for path in chart.paths())
    assert f" {heights['0']}V{heights['3']}h" in lower
    assert f" {heights['3']}V{heights['5']}h" in upper
