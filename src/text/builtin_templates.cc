#include "text/builtin_templates.h"

namespace forerun {
namespace {

// DeepSeek publishes V4's prompt format as a Python program. The model was trained on these exact texts.
//
// - Adjacent user messages and tool results share one turn. Results carry no ids, so they are put in the
//   order of their calls.
// - Reasoning before the last user turn is dropped, unless there are tools.
// - The format has no mark for a system message. One that is not the first raises an error, from which
//   ChatRenderer learns to join it to the first or to make it a user message.
constexpr std::string_view kDeepSeekV4 = R"jinja(
{%- macro effort_section(effort) %}
{% if effort == 'high' %}
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

{% elif effort in ['xhigh', 'max'] %}
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

{% endif %}
{% endmacro %}

{%- macro tools_section() %}
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{% for tool in tools %}
{{ (tool.function or tool) | tojson }}
{% endfor %}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
{% endmacro %}

{%- macro invoke(function) %}
<｜DSML｜invoke name="{{ function.name }}">
{% for key, value in function.arguments | items %}
<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
  {{- value if value is string else value | tojson -}}
</｜DSML｜parameter>
{% else %}

{% endfor %}
</｜DSML｜invoke>
{% endmacro %}

{%- macro user_turn(parts, ids) %}
  {%- set given = parts | selectattr('role', 'eq', 'tool') | list %}
  {%- set results = namespace(sorted=[], written=0) %}
  {%- for id in ids %}
    {%- set results.sorted = results.sorted + given | selectattr('tool_call_id', 'eq', id) | list %}
  {%- endfor %}
  {%- set results.sorted = results.sorted + given | rejectattr('tool_call_id', 'in', ids) | list %}
  {%- for part in parts %}
    {{- '<｜User｜>' if loop.first else '\n\n' }}
    {%- if part.role == 'tool' %}
      {{- '<tool_result>' ~ results.sorted[results.written].content ~ '</tool_result>' }}
      {%- set results.written = results.written + 1 %}
    {%- else %}
      {{- part.content }}
    {%- endif %}
  {%- endfor %}
{%- endmacro %}

{%- set thinks = thinking | default(enable_thinking | default(reasoning_effort | default('none') != 'none')) %}
{%- set keeps_old_reasoning = tools or not drop_thinking | default(true) %}
{%- set state = namespace(last_question=-1, parts=[], ids=[]) %}
{%- for message in messages %}
  {%- if message.role in ['user', 'tool'] %}{% set state.last_question = loop.index0 %}{% endif %}
{%- endfor %}

{{- '<｜begin▁of▁sentence｜>' }}
{{- effort_section(reasoning_effort) if thinks }}
{{- messages[0].content if messages[0].role == 'system' }}
{{- '\n\n' ~ tools_section() if tools }}
{%- if response_format %}
  {{- '\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n' }}
  {{- response_format | tojson }}
{%- endif %}

{%- for message in messages %}
  {%- if message.role in ['user', 'tool'] %}
    {%- set state.parts = state.parts + [message] %}
    {%- if loop.last or loop.nextitem.role not in ['user', 'tool'] %}
      {{- user_turn(state.parts, state.ids) }}
      {%- set state.parts = [] %}
    {%- endif %}
  {%- elif message.role == 'assistant' %}
    {{- '<｜Assistant｜>' }}
    {%- if thinks and (keeps_old_reasoning or loop.index0 > state.last_question) %}
      {{- '<think>' ~ (message.reasoning_content or '') }}
    {%- endif %}
    {{- '</think>' ~ (message.content or '') }}
    {%- if message.tool_calls %}
      {%- set state.ids = message.tool_calls | map(attribute='id') | select('string') | unique(true) | list %}
      {{- '\n\n<｜DSML｜tool_calls>\n' }}
      {%- for each in message.tool_calls %}{{ invoke(each.function or each) }}{% endfor %}
      {{- '</｜DSML｜tool_calls>' }}
    {%- endif %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- elif message.role == 'latest_reminder' %}
    {{- '<｜latest_reminder｜>' ~ message.content }}
  {%- elif message.role != 'system' or not loop.first %}
    {{- raise_exception('DeepSeek-V4 takes no message of the role ' ~ message.role ~ ' at index ' ~ loop.index0) }}
  {%- endif %}
{%- endfor %}
{{- '<｜Assistant｜>' ~ ('<think>' if thinks else '</think>') if add_generation_prompt -}}
)jinja";

}  // namespace

std::string_view builtin_template(std::string_view model_type) {
  return model_type == "deepseek_v4" ? kDeepSeekV4 : "";
}

}  // namespace forerun
