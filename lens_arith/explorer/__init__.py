"""The notebook widget. Python works out and lays out each panel, and the browser sends clicks."""
