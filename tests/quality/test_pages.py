import polars as pl
import support
from quality_support import INDEX, replace_where, write_suite

from fibinet.cli.stages import run_init
from fibinet.project import Project

COLUMN_NAME = "<script>alert('$name')</script>"
CELL = '<script>alert(1)</script><img src="x">'


def test_markup_in_the_logs_stays_text_and_no_page_makes_a_request(tmp_path, browser):
    (logs_directory := tmp_path / "logs").mkdir()
    for day in range(4):
        rows = support.simulate_flat_day(day).with_columns(pl.col("site").replace("news", CELL))
        if day == 3:
            invalid_price = replace_where(INDEX == 3, "price", pl.lit(CELL))
            rows = rows.with_columns(invalid_price, pl.col("user").hash())
        rows.rename({"site": COLUMN_NAME}).write_csv(logs_directory / f"<b>day{day}.csv")
    (logs_directory / "<b>day.csv").touch()
    run_init(tmp_path / "project", logs=str(logs_directory), label="click", models="lr,fibinetpp")
    project = support.set_param(Project(tmp_path / "project"), "training.epochs", 1)
    kwargs = {"column": COLUMN_NAME, "value_set": ["mail"]}
    check = {"type": "expect_column_values_to_be_in_set", "kwargs": kwargs, "severity": "warning"}
    write_suite(project, check)
    support.run_stages(project)

    page, requests, texts = browser.new_page(), [], {}
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: requests.append(message.text))  # Shows blocked requests.
    paths = sorted(project.reports_directory.rglob("*.html"))
    urls = [path.as_uri() for path in paths]
    for path in paths:
        page.goto(path.as_uri())
        assert page.locator("script, img, b").count() == 0, path
        assert set(page.locator("a").evaluate_all("all => all.map(a => a.href)")) <= set(urls)
        texts[path] = page.locator("body").text_content()
    assert requests == urls
    data_docs = "".join(text for path, text in texts.items() if "data-docs" in path.parts)
    for text in texts[project.model_report_path], texts[project.quality_report_path], data_docs:
        assert COLUMN_NAME in text
        assert CELL in text
