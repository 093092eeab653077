"""The plan and the status as one page, with no script and nothing to load."""

from typing import Any

import jinja2
from fastapi.responses import HTMLResponse

from tandem.placement.plan import Plan

_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'", "Cache-Control": "no-store"}

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="5">
<title>{{ status.model }} · Tandem</title>
<style>
  :root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
  body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
  h1 { overflow-wrap: anywhere }
  table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #8884; text-align: left; white-space: nowrap }
</style>
<h1>{{ status.model }}</h1>
{% set load, acceptance = status.load, status.acceptance %}
<table>
  <tr><th>Engine<td>{{ "ready" if load.ready else "not ready" }}
  <tr><th>Requests<td>{{ load.running }} running of {{ plan.limits.parallel }}, {{ load.waiting }} waiting
  <tr><th>Cache<td>{{ load.cache_tokens_used }} of {{ load.cache_tokens }} tokens
  <tr><th>Longest sequence<td>{{ plan.max_model_len }} tokens
  <tr><th>Served<td>{{ status.tokens.prompt }} prompt tokens, {{ status.tokens.generated }} generated
  <tr><th>Speculation<td>{{ plan.spec_type }}{% if plan.draft %} on {{ plan.draft.devices | join(", ") }}{% endif %}
  {% if acceptance.draft_n %}
  <tr><th>Accepted<td>{{ acceptance.draft_n_accepted }} of {{ acceptance.draft_n }} drafted tokens
    ({{ "{:.0%}".format(acceptance.rate) }})
  {% endif %}
</table>
<h2>Tiers</h2>
<table>
  <tr><th>Layers<th>Devices
  {% for tier in plan.tiers %}
  <tr><td>{{ tier.layers[0] }} to {{ tier.layers[1] - 1 }}<td>{{ tier.devices | join(", ") }}
  {% endfor %}
</table>
<h2>Planned memory</h2>
<table>
  <tr><th>Device<th>Weights<th>Cache<th>Scratch and runtime<th>Total<th>Usable
  {% for device in plan.devices %}
  <tr><td>{{ device.name }}
    {% for size in (device.weight_bytes, device.cache_bytes, device.scratch_bytes + device.runtime_bytes,
                    device.total_bytes, device.usable_bytes) %}<td>{{ size | filesizeformat(true) }}{% endfor %}
  {% endfor %}
</table>
<h2>Actors</h2>
<table>
  <tr><th>Role<th>Device<th>Process<th>State<th>Memory
  {% for actor in status.actors %}
  <tr><td>{{ actor.role }}<td>{{ actor.device }}<td>{{ actor.pid or "" }}<td>{{ actor.state }}
    <td>{{ actor.used_bytes | filesizeformat(true) if actor.used_bytes }}
  {% endfor %}
</table>
</html>
"""

_TEMPLATE = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(_PAGE)


def dashboard_page(plan: Plan, status: dict[str, Any]) -> HTMLResponse:
    return HTMLResponse(_TEMPLATE.render(plan=plan, status=status), headers=_HEADERS)
