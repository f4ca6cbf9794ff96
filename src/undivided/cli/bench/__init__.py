"""`undivided bench`: a suite runs contenders on cases, and the report is shown as tables, JSON or a chart."""
