"""Parses Prometheus text and Grafana's queries with Prometheus's own client and grammar."""

import json
from pathlib import Path

import promql_parser
from prometheus_client.parser import text_string_to_metric_families

DEPLOY = Path(__file__).parents[3] / "deploy"


def samples(text):
    """Return the values by name and sorted labels."""
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(each.name, tuple(sorted(each.labels.items()))): each.value for each in found}
    assert len(values) == len(found), "a series is there twice"
    return values


def grafana_queries():
    """Each query comes with its legend, and has the dashboard's variables filled in."""
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    return [
        (target["expr"].replace("$__rate_interval", "5m").replace("$instance", ".*"), target["legendFormat"])
        for panel in panels
        for target in panel["targets"]
    ]


def names_in(query):
    """Return the metrics and labels that a query uses."""
    metrics, labels = set(), set()

    def visit(node):
        if isinstance(node, promql_parser.MatrixSelector):
            node = node.vector_selector
        if isinstance(node, promql_parser.VectorSelector):
            metrics.add(node.name)
            labels.update(matcher.name for matcher in node.matchers.matchers)
        elif isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            labels.update(node.modifier.labels)

    promql_parser.walk(promql_parser.parse(query), pre_visit=visit)
    return metrics, labels
