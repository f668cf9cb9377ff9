from tests.scheduler.importers.operator_tables import PAGE, page


def test_the_table_of_operators_is_current():
    assert PAGE.read_text() == page(), "run `make operator-tables`"
