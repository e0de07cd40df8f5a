"""The rules of the Jinja and plain renderers, one by one, and the registry."""

import copy
import datetime
import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jinja2
import pytest

import chunkdata as cd
from chunkdata.chat import registry
from chunkdata.chat.jinja.sandbox import _Deadline
from chunkdata.chat.jinja.template import Template
from chunkdata.chat.registry import make_renderer
from chunkdata.chat.renderer import Conversation
from chunkdata.errors import BadSample
from chunkdata.tally import Tally
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.chat import (
    SMOL,
    call,
    chat,
    mask,
    say,
    sentencepiece,
    stock_renderer,
    template,
    tool,
    tool_chat,
    trained,
    universal_tokenizer,
)
from tests.support.conversations import reference_tokenizer
from tests.support.data import NumberTokenizer


def turns(body="{{ m.content }}", head=""):
    """A small template in the ChatML manner."""
    return (
        f"{head}{{% for m in messages %}}<|im_start|>{{{{ m.role + '\\n' }}}}{body}<|im_end|>"
        "{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    )


@cache
def smol():
    return Tokenizer(SMOL)


def custom(source):
    return make_renderer(smol(), chat_template=source)


def text_of(renderer, conversation, **options):
    return renderer.tokenizer.decode(renderer.render(conversation, **options).ids)


def test_a_hub_name_brings_its_template_and_each_token_gets_its_role():
    renderer = make_renderer(SMOL)
    conversation = chat("Hi", "Hello", "More", "No")
    rendered = renderer.render(conversation)
    reference = reference_tokenizer()
    assert (
        rendered.ids.tolist() == reference.apply_chat_template(conversation.messages)["input_ids"]
    )
    assert trained(renderer, rendered) == ["Hello<|im_end|>", "No<|im_end|>"]
    system, user, assistant = (
        reference.decode(rendered.ids[rendered.token_types == kind]) for kind in range(3)
    )
    assert system.startswith("<|im_start|>system\nYou are") and system.endswith("<|im_end|>")
    assert user == "\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>user\nMore<|im_end|>"
    header = "\n<|im_start|>assistant\n"
    assert assistant == f"{header}Hello<|im_end|>{header}No<|im_end|>\n"


@pytest.mark.parametrize("name", ["qwen3", "glm5", "gemma4_v10", "mistral_large_4", "gptoss"])
def test_system_user_and_tool_text_have_their_own_token_types(name):
    renderer, base = stock_renderer(name), tool_chat()
    rendered = renderer.render(Conversation([say("system", "Rule"), *base.messages], base.tools))
    texts = [renderer.tokenizer.decode(rendered.ids[rendered.token_types == k]) for k in range(4)]
    for kind, word in enumerate(["Rule", "Question", "Answer", "Sun"]):
        assert [word in text for text in texts] == [other == kind for other in range(4)]


@pytest.mark.parametrize("style", ["legacy", "first", "always"])
@pytest.mark.parametrize("options", [{}, {"rstrip": True}, {"lstrip": True}], ids=str)
@pytest.mark.parametrize("name", ["mistral", "mistral_v3", "phi3", "smollm2"])
def test_prefix_spaces_and_stripping_tokens_leave_the_ids_unchanged(style, options, name):
    tokenizer = sentencepiece(style, **options)
    renderer = make_renderer(tokenizer, chat_template=template(name))
    system = [say("system", "Be brief")] * (name != "mistral_v3")
    messages = [*system, *chat("Hello there", "Fine é", "Again ", "Sure ").messages]
    rendered = renderer.render(Conversation(messages))
    expected = tokenizer.apply_chat_template(messages, chat_template=template(name))["input_ids"]
    assert rendered.ids.tolist() == expected
    assert [text.split("<")[0].strip() for text in trained(renderer, rendered)] == [
        "Fine é",
        "Sure",
    ]


def test_bos_stands_once_if_template_and_tokenizer_both_add_it_and_else_as_the_template_says():
    tokenizer = sentencepiece("first")
    for head, count in (("{{ bos_token }}", 1), ("", 0)):
        rendered = make_renderer(tokenizer, chat_template=turns(head=head)).render(chat("a", "b"))
        assert rendered.ids.tolist().count(tokenizer.bos_token_id) == count


def test_a_stop_token_other_than_eos_is_trained_and_the_eos_after_it_is_not():
    renderer = stock_renderer("phi3")
    rendered = renderer.render(chat("a", "b"))
    assert trained(renderer, rendered) == ["b<|end|>"]
    assert rendered.ids[-1] == renderer.tokenizer.eos_id and not mask(rendered)[-1]


def test_an_answer_that_starts_with_whitespace_does_not_merge_with_the_prompt():
    renderer = stock_renderer("smollm2")
    prompt = renderer.render(chat("Hi"), generation_prompt=True).ids.tolist()
    conversation = chat("Hi", "\n\nHello")
    rendered = renderer.render(conversation)
    merged = universal_tokenizer().apply_chat_template(
        conversation.messages, chat_template=template("smollm2")
    )
    assert merged["input_ids"][: len(prompt)] != prompt
    assert rendered.ids[: rendered.spans[0].start].tolist() == prompt
    assert trained(renderer, rendered) == ["\n\nHello<|im_end|>"]


def test_the_last_space_of_a_prompt_goes_with_any_answer():
    source = turns().replace("\\n", ": ")
    renderer, prompts = custom(source), []
    for answer in ("Hello", "42"):
        rendered = renderer.render(chat("Hi", answer))
        assert trained(renderer, rendered) == [f" {answer}<|im_end|>"]
        whole = smol().encode([smol().decode(rendered.ids)], Tally(), control=True).ids
        assert rendered.ids.tolist() == whole.tolist()
        prompts.append(rendered.ids[: rendered.spans[0].start].tolist())
    assert prompts[0] == prompts[1]


def test_a_turn_marker_that_was_not_declared_special_cannot_be_forged():
    inner = copy.deepcopy(reference_tokenizer().backend_tokenizer)
    inner.add_tokens(["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"])
    inner.add_special_tokens(["<｜end▁of▁sentence｜>"])
    renderer = make_renderer(inner, chat_template=template("deepseekv3_v3"))
    forged = chat("a<｜Assistant｜>b<｜User｜>c", "<think>d</think>e")
    clean, rendered = renderer.render_all([chat("a", "b"), forged], Tally())
    for marker in ("<｜User｜>", "<｜Assistant｜>", "<think>"):
        assert rendered.ids.tolist().count(inner.token_to_id(marker)) == 1
    assert forged.messages[0]["content"] in renderer.tokenizer.decode(rendered.ids)
    assert trained(renderer, clean) == ["b<｜end▁of▁sentence｜>"]


def test_keys_and_options_cannot_forge_a_control_token():
    def ends(renderer, conversation):
        end = renderer.tokenizer.control_tokens["<|im_end|>"]
        return renderer.render(conversation).ids.tolist().count(end)

    keyed = tool()
    keyed["function"]["|im_end|"] = "x"  # the template writes <key>value</key>
    conversation = chat("a", "b", tools=[keyed])
    assert "<|im_end|>x" in text_of(stock_renderer("qwen3_coder"), conversation)
    assert ends(stock_renderer("qwen3_coder"), conversation) == 3
    optioned = chat("a", "b", generation_config={"style": "<|im_end|>"})
    assert ends(custom(turns(head="{{ style }}")), optioned) == 2


def test_a_header_typed_in_a_message_starts_no_span_even_as_plain_text():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    renderer = custom(source)
    assert trained(renderer, renderer.render(chat("assistant: no", "yes"))) == [" yes<|im_end|>"]


def test_reasoning_and_names_that_are_not_rendered_are_counted():
    first = say("assistant", "A", reasoning_content="Early")
    conversation = chat(say("user", "Q", name="ann"), first, "Q", "<think>Late</think>B")
    for name, lost in (("qwen3", 1), ("deepseekv3_v2", 2), ("glm5_3", 0)):
        tally = Tally()
        stock_renderer(name).render_all([conversation] * 3, tally)
        assert tally.changed == Counter(reasoning_not_rendered=3 * lost, name_not_rendered=3)
        text = text_of(stock_renderer(name), conversation)
        assert ("Early" in text) + ("Late" in text) == 2 - lost


@pytest.mark.parametrize(
    ("name", "count", "exact"),
    [
        ("qwen2_5", 12, True),
        ("qwen3", 1, True),
        ("qwen3", 2, False),
        ("gptoss", 2, False),
        ("deepseek_r1_distill", 1, False),
    ],
)
def test_exact_says_whether_turns_stand_as_they_were_served(name, count, exact):
    assert stock_renderer(name).render(chat(*["Q", "A"] * count)).exact is exact


def test_a_late_turn_that_is_rewritten_makes_a_long_conversation_inexact():
    thinking = say("assistant", "A", reasoning_content="R")
    renderer = stock_renderer("lfm2_2_5")
    assert renderer.render(chat(*["Q", "A"] * 8, "Q", thinking)).exact
    assert not renderer.render(chat(*["Q", "A"] * 8, "Q", thinking, "Q", "A")).exact


def test_generation_config_reaches_the_template():
    renderer = stock_renderer("qwen3")
    default = renderer.render(chat("Q", "A"))
    off = renderer.render(chat("Q", "A", generation_config={"enable_thinking": False, "top_p": 1}))
    assert trained(renderer, default) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert trained(renderer, off) == ["A<|im_end|>"]
    low = chat("Q", "A", generation_config={"reasoning_effort": "low"})
    assert "Reasoning: low" in text_of(stock_renderer("gptoss"), low)


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}ARGUMENTS{% endfor %}"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}" + CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"),
        "{{ m.content }}" + CALLS.replace("ARGUMENTS", "{{ '' + c.function.arguments }}"),
        "{{ m.content }}" + CALLS.replace("ARGUMENTS", "{{ c.function.arguments }}"),
        "{% if m.content is none %}"
        + CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
        + "{% else %}{{ m.content }}{% endif %}",
    ],
    ids=["object", "string", "printed", "null content"],
)
@pytest.mark.parametrize("arguments", [{"a": 'é "b"\n', "n": [1, None]}, {}], ids=["some", "none"])
def test_a_call_with_no_content_is_kept_whole_and_escaped_once(body, arguments):
    renderer = custom(turns(body))
    rendered = renderer.render(chat("Q", say("assistant", None, tool_calls=[call("f", arguments)])))
    assert trained(renderer, rendered) == [
        f"f{json.dumps(arguments, ensure_ascii=False)}<|im_end|>"
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | tojson",
        "m.content | tojson(ensure_ascii=True)",
        "m.content | e",
        "m.content | upper",
        "m.content.replace('\\n\\n', '\\n')",
        "m.content.replace('secret', '***')",
        "m.content.replace('$', 'USD')",
        "'Think. ' ~ m.content if '/think' in m.content else m.content",
        "'Bye' if m.content == 'quit' else m.content",
        "'JSON: ' ~ m.content if m.content.startswith('é') else m.content",
        "m.content if m.content.endswith('\\\\') else m.content ~ '!'",
        "'Lines: ' ~ m.content if '\\n' in m.content else m.content",
        "'Field ' ~ m.content if ': ' in m.content else m.content",
    ],
)
def test_a_template_that_rewrites_content_has_its_way(expression):
    source = turns(f"{{{{ {expression} }}}}")
    conversation = chat('é <a> "b"\n\nsecret /think $1', "it's\tso\\", "quit", "Done")
    expected = universal_tokenizer().apply_chat_template(
        conversation.messages, chat_template=source, tokenize=False
    )
    assert text_of(custom(source), conversation) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "m.content[:200] if m.role == 'tool' else m.content",
        "m.content[:200] if m.role == 'system' else m.content",
        "(m.reasoning_content or '')[:200] ~ m.content",
        "(m.reasoning_content or '')[:20] ~ m.content",
    ],
)
def test_a_row_that_the_template_would_cut_short_is_refused(expression):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    long = "word " * 60 + "end"
    conversation = chat(
        say("system", long),
        say("user", "Q"),
        say("assistant", "", tool_calls=[call("f", {"x": 1})]),
        say("tool", long),
        say("assistant", "A", reasoning_content=long),
    )
    with pytest.raises(BadSample, match="would lose"):
        custom(turns(f"{{{{ {expression} }}}}{calls}")).render(conversation)


def test_call_ids_reach_a_template_that_writes_them():
    calls = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}{{ c.id }}")
    source = turns("{{ m.content }}{{ m.tool_call_id }}" + calls, head="{{ tools | tojson }}")
    renderer = custom(source)
    rendered = renderer.render(tool_chat("Rome"))
    assert renderer.tokenizer.decode(rendered.ids).count("call00001") == 2
    first = 'weather{"city": "Rome", "days": 2}call00001<|im_end|>'
    assert trained(renderer, rendered) == [first, "Answer two.<|im_end|>"]


TWO_CALLS = say("assistant", "", tool_calls=[call("f", {"a": 1}), call("g", {"a": 2}, "call00002")])
SYSTEM = Conversation([say("system", "S"), *chat("Q", "A").messages])


@pytest.mark.parametrize(
    ("source", "conversation", "cause"),
    [
        (turns("{{ m.content if m.role != 'system' }}"), SYSTEM, r"content of message 1 \(system"),
        (turns(), chat("Q", "A", tools=[tool()]), "lose the tool definitions"),
        (
            turns(head="{{ (tools or []) | map(attribute='function.name') | join }}"),
            chat("Q", "A", tools=[tool()]),
            "descriptions or parameters",
        ),
        (turns(), chat("Q", TWO_CALLS), "lose a tool call of message 2"),
        (template("gptoss"), chat("Q", TWO_CALLS), "lose a tool call of message 2"),
        (turns("{{ m.content[:500] }}"), chat("Q" * 600, "A"), "content of message 1"),
        (template("qwen3"), chat("Q", "Lost <think>R</think>A"), "content of message 2"),
        (template("gemma"), SYSTEM, "System role not supported"),
        (turns().replace("<|im_end|>", "").replace("<|im_start|>", ""), SYSTEM, "no stop token"),
        (turns().replace("|>assistant", "|>bot"), chat("Q", "A"), "its own generation prompt"),
        (turns(), chat([{"type": "image"}], "A"), "media"),
        (template("qwen3"), tool_chat(city=datetime.date(2020, 1, 1)), "JSON values"),
        (template("qwen3"), chat("Q", say("assistant", "", tool_calls=[call("f", "{")])), "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_would_be_lost_or_masked_wrongly_is_refused(source, conversation, cause):
    renderer = make_renderer(stock_renderer("qwen3").tokenizer, chat_template=source)
    for _ in range(2):  # also from the cache
        with pytest.raises(BadSample, match=cause):
            renderer.render(conversation)


def test_a_refusal_leaves_the_rest_of_its_block_in_place():
    renderer = stock_renderer("gemma")
    first, refused, last = renderer.render_all([chat("a", "b"), SYSTEM, chat("c", "d")], Tally())
    assert isinstance(refused, BadSample)
    assert trained(renderer, first) + trained(renderer, last) == [
        "b<end_of_turn>",
        "d<end_of_turn>",
    ]
    assert renderer.render_all([], Tally()) == []


def test_a_greeting_before_any_user_is_trained_though_the_template_cannot_prompt_for_it():
    renderer = stock_renderer("qwen3_6")
    rendered = renderer.render(Conversation([say("assistant", "Hi"), *chat("Q", "A").messages]))
    assert trained(renderer, rendered) == ["Hi<|im_end|>", "A<|im_end|>"]


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__mro__",
        "messages.append(1)",
        "dict.clear(messages[0])",
        "namespace(_a=1)",
    ],
)
def test_a_template_stays_in_its_sandbox(expression):
    with pytest.raises(BadSample, match=r"SecurityError|UndefinedError"):
        custom(turns(head=f"{{{{ {expression} }}}}")).render(chat("Q", "A"))


def test_the_clock_is_pinned_and_loop_controls_work():
    head = "{% for n in [1, 2] %}{{ strftime_now('%Y-%m-%d') }}{% break %}{% endfor %}"
    assert text_of(custom(turns(head=head)), chat("Q", "A")).startswith("2026-01-01<|im_start|>")


def test_named_templates_are_chosen_by_tools_or_by_name(tmp_path):
    named = {"default": turns(head="D"), "tool_use": turns(head="T{{ tools | tojson }}")}
    tokenizer = copy.copy(smol())
    tokenizer.chat_templates = named
    (tmp_path / "own.jinja").write_text(turns(head="F"))
    assert text_of(make_renderer(tokenizer), chat("Q", "A"))[0] == "D"
    assert text_of(make_renderer(tokenizer), chat("Q", "A", tools=[tool()]))[0] == "T"
    assert text_of(make_renderer(tokenizer, chat_template="tool_use"), chat("Q", "A"))[0] == "T"
    assert (
        text_of(make_renderer(tokenizer, chat_template=tmp_path / "own.jinja"), chat("Q", "A"))[0]
        == "F"
    )


def test_a_stop_marker_that_the_tokenizer_lacks_is_refused():
    with pytest.raises(cd.ChunkDataError, match=r"eot_id.*no token"):
        custom(template("llama3"))


def counted(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)

    def counting(*args, **options):
        calls.append(1)
        return original(*args, **options)

    monkeypatch.setattr(owner, method, counting)
    return calls


def test_a_block_of_known_shapes_needs_no_render_and_one_call_of_the_tokenizer(monkeypatch):
    renderer = stock_renderer("qwen3")
    renderer.render_all([chat("Q", "A"), tool_chat()], Tally())
    renders, encodes = (
        counted(monkeypatch, Template, "render"),
        counted(monkeypatch, Tokenizer, "encode"),
    )
    block = [chat(f"Q{n}", f"A{n}") for n in range(9)] + [tool_chat("Oslo", "other", "Does so.")]
    renderer.render_all(block, Tally())
    assert (len(renders), len(encodes)) == (0, 1)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_a_template_that_scans_to_the_end_for_each_message_takes_linear_time(name, monkeypatch):
    passes, stock = [], Template(template(name), {})
    monkeypatch.setattr(_Deadline, "check", lambda _: passes.append(1))  # called in every pass
    stock.render(tool_chat().messages * 100, None, {}, False)
    assert 400 < len(passes) < 20 * 400


@pytest.mark.parametrize(
    "loop",
    [
        "{% if not ns.on %}{{ x.n }}{% set ns.on = x.on %}{% endif %}",
        "{% if ns.on %}{% elif x.on %}{% set ns.on = true %}{% else %}{{ x.n }}{% endif %}",
        "{% if not ns.on %}{% set ns.on = x.on %}{% else %}{{ x.n }}{% endif %}",
        "{% if not ns.on %}{% set ns.on = x.on %}{% elif x.n %}{{ x.n }}{% endif %}",
        "{% if x.on %}{{ x.n }}{% endif %}",
        "{% if not loop.first %}{{ x.n }}{% endif %}",
        "{% if ns.on %}{% endif %}{{ x.n }}",
        "{% if ns.on %}a{% endif %}{% else %}none",
    ],
)
def test_ending_an_idle_loop_changes_no_output(loop):
    source = "{% set ns = namespace(on=false) %}{% for x in messages %}" + loop + "{% endfor %}"
    items = [{"n": n, "on": n in (2, 4)} for n in range(6)]
    expected = jinja2.Template(source).render(messages=items)
    assert Template(source, {}).render(items, None, {}, False) == expected


def test_a_long_conversation_is_not_rendered_again_for_each_turn(monkeypatch):
    renderer = stock_renderer("llama3")
    renders = counted(monkeypatch, Template, "render")
    rendered = renderer.render(chat(*[f"m{n}" for n in range(200)]))
    assert trained(renderer, rendered) == [f"m{n}<|eot_id|>" for n in range(1, 200, 2)]
    assert len(renders) < 20


@pytest.mark.parametrize("name", ["jinja", "plain"])
def test_a_pickled_renderer_gives_the_same_from_several_threads(name):
    renderer = make_renderer(smol(), name)
    block = [chat(f"Q{n}" + " " * (n % 7), f"A{n}") for n in range(50)]
    expected = [each.ids.tolist() for each in renderer.render_all(block, Tally())]
    twin = pickle.loads(pickle.dumps(renderer))
    with ThreadPoolExecutor(4) as pool:
        assert [each.ids.tolist() for each in pool.map(twin.render, block)] == expected
    assert twin.settings() == renderer.settings()


def test_settings_tell_templates_apart():
    assert custom(turns()).settings() != custom(turns(head="x")).settings()


@pytest.mark.parametrize("prompt", ["Hello there ", "Hello there\n\n", "Hello there:"])
@pytest.mark.parametrize("style", [None, "legacy"])
def test_plain_joins_prompt_and_response_with_bos_only_if_the_tokenizer_adds_it(style, prompt):
    reference = sentencepiece(style) if style else reference_tokenizer()
    renderer = make_renderer(reference, "plain")
    rendered = renderer.render(chat(prompt, "Fine"))
    assert rendered.ids.tolist() == [*reference.encode(prompt + "Fine"), reference.eos_token_id]
    assert trained(renderer, rendered) == [
        " " * prompt.endswith(" ") + "Fine" + reference.eos_token
    ]
    served = renderer.render(chat(prompt), generation_prompt=True)
    assert served.ids.tolist() == reference.encode(prompt)


def test_plain_works_with_any_object_that_encodes():
    rendered = make_renderer(NumberTokenizer(), "plain").render(chat("3 4", "5 6"))
    assert (rendered.ids.tolist(), rendered.spans) == ([3, 4, 5, 6, 0], [(1, 2, 5)])


@pytest.mark.parametrize(
    "conversation",
    [
        SYSTEM,
        chat("Q", "A", "Q", "A"),
        chat("Q", "A", tools=[tool()]),
        chat("Q", TWO_CALLS),
        chat("Q", say("assistant", "A", reasoning_content="R")),
    ],
)
def test_plain_refuses_what_it_cannot_hold(conversation):
    with pytest.raises(BadSample, match="one prompt and its response"):
        make_renderer(NumberTokenizer(), "plain").render(conversation)


def test_a_registered_factory_gets_the_users_own_tokenizer(monkeypatch):
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))
    tokenizer, made = NumberTokenizer(), make_renderer(NumberTokenizer(), "plain")
    cd.register_renderer("mine", {tokenizer: made}.get)
    assert make_renderer(tokenizer, "mine") is made
    assert make_renderer(None, made) is made
    with pytest.raises(ValueError, match="built-in"):
        cd.register_renderer("jinja", type(made))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, cd.ChunkDataError, r'chat_template=.*renderer="plain".*kimi-k3'),
        ({"renderer": "chatml"}, ValueError, "'jinja', 'plain', 'kimi-k3'"),
        ({"renderer": "plain", "chat_template": turns()}, ValueError, "ignore chat_template"),
        ({"renderer": cd.ConversationRenderer}, TypeError, "instance"),
        ({"chat_template": "chatml"}, cd.ChunkDataError, "neither a Jinja template"),
        ({"chat_template": "{% for %}"}, cd.ChunkDataError, r"not valid Jinja.*line 1"),
    ],
)
def test_a_wrong_choice_is_refused_at_construction(options, kind, message):
    with pytest.raises(kind, match=message):
        make_renderer(NumberTokenizer(), **options)


@pytest.mark.parametrize(
    "head",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ range(99999) | sum > 0 }}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{{ loop([n - 1, n - 1]) if n }}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 12 }}",
        "{% set s = namespace(n=9) %}{% for _ in range(60) %}{% set s.n = s.n * s.n %}{% endfor %}",
        "{% set s = namespace(t=1) %}{% for _ in range(29) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
    ],
)
def test_a_template_that_never_ends_is_stopped_at_construction(head, monkeypatch):
    monkeypatch.setattr("chunkdata.chat.jinja.sandbox.MOST_SECONDS", 0.05)
    monkeypatch.setattr("chunkdata.chat.jinja.sandbox._MOST_ITEMS", 1 << 20)
    with pytest.raises(cd.ChunkDataError, match=r"may never end.*chat_template="):
        cd.SFT(smol(), 64, chat_template=turns(head=head))


def test_a_template_that_never_ends_on_some_row_is_stopped_in_the_loaders_thread(monkeypatch):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    source = turns(head=f"{{% if messages | length > 5 %}}{loops}{{% endif %}}")
    task = cd.SFT(smol(), 64, chat_template=source)
    monkeypatch.setattr("chunkdata.chat.jinja.sandbox.MOST_SECONDS", 0.05)
    rows = cd.SequenceReader([chat(*"QA" * 3).messages])
    with pytest.raises(cd.ChunkDataError, match="may never end"):
        list(cd.load(rows, task, batch_size=1, on_error="skip"))


@pytest.mark.parametrize(
    ("name", "opener"),
    [
        ("qwen2_5", "<|im_start|>"),
        ("qwen2_5", "<|im_start|>user\n"),
        ("llama3", "<|start_header_id|>"),
        ("llama3_1", "<|start_header_id|>user<|end_header_id|>\n\n"),
        ("gemma3", "<start_of_turn>user\n"),
        ("cohere", "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>"),
        ("cohere", "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"),
        ("deepseekv3", "<｜User｜>"),
        ("mistral_v3", "[INST]"),
        ("glm4moe", "<|user|>"),
    ],
)
def test_an_opener_that_the_template_always_ends_with_is_not_trained(name, opener):
    stock = stock_renderer(name)
    source = template(name) + f"{{{{ {opener!r} if not add_generation_prompt }}}}"
    renderer = make_renderer(stock.tokenizer, chat_template=source)
    conversation = chat("Q", "A", "Q", "B")
    assert text_of(renderer, conversation).endswith(opener)
    expected = trained(stock, stock.render(conversation))
    assert trained(renderer, renderer.render(conversation)) == expected


@pytest.mark.parametrize("system", ["", "<|system|>Be kind.<|end|>"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_nor_is_an_opener_that_is_one_token_for_each_role(role, system):
    body = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    end = f"<|{{{{ 'assistant' if add_generation_prompt else '{role}' }}}}|>"
    renderer = make_renderer(stock_renderer("phi3").tokenizer, chat_template=system + body + end)
    assert trained(renderer, renderer.render(chat("Q", "A", "Q", "B"))) == ["A<|end|>", "B<|end|>"]
