//! Each family's calls and thoughts, held to their schemas.

use super::{scripted::scripted, *};

/// What shows a format in a template, its tags that are special tokens, and its call of `f` with a text and a number.
const FORMATS: [(&str, &[&str], &str); 11] = [
    (
        "<tool_call>",
        &[],
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"12\", \"n\": 3}}\n</tool_call>",
    ),
    ("ipython", &[], "{\"name\": \"f\", \"parameters\": {\"a\": \"12\", \"n\": 3}}"),
    (
        "[TOOL_CALLS]",
        &["[TOOL_CALLS]"],
        "[TOOL_CALLS][{\"name\": \"f\", \"arguments\": {\"a\": \"12\", \"n\": 3}}]",
    ),
    (
        "[TOOL_CALLS][ARGS]",
        &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        "[TOOL_CALLS]f[ARGS]{\"a\": \"12\", \"n\": 3}",
    ),
    (
        "<|/tool|>",
        &["<|tool_call|>", "<|/tool_call|>"],
        "<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"a\": \"12\", \"n\": 3}}]<|/tool_call|>",
    ),
    (
        "<function=<parameter=",
        &[],
        "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "<arg_key>",
        &["<tool_call>", "<arg_key>", "</arg_value>"],
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>12</arg_value>\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    ),
    (
        "<|tool_call>",
        &["<|tool_call>", "<tool_call|>", "<|\"|>"],
        "<|tool_call>call:f{a:<|\"|>12<|\"|>,n:3}<tool_call|>",
    ),
    (
        "<|tool_call_start|>",
        &["<|tool_call_start|>", "<|tool_call_end|>"],
        "<|tool_call_start|>[f(a=\"12\", n=3)]<|tool_call_end|>",
    ),
    (
        "<｜tool▁calls▁begin｜>",
        &[],
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"a\": \"12\", \"n\": 3}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "<｜tool▁calls▁begin｜>```json",
        &["<｜tool▁sep｜>"],
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"a\": \"12\", \"n\": 3}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
];

fn serving(sign: &str, specials: &[&str], texts: &[&str]) -> (Sandbox, Served) {
    let sandbox = scripted(
        &format!("{{# tools {sign} #}}{{{{ messages[-1].content }}}}{{{{ end }}}}"),
        specials,
        texts,
    );
    let served = Served::new(&sandbox, "m.zmlc");
    (sandbox, served)
}

/// The thought, the content and the calls of the answer to a prompt that ends so. A stream must give the same.
fn ask(served: &Served, end: &str, more: Json) -> [String; 3] {
    let request = json!({ "messages": [{ "role": "user", "content": "a" }], "chat_template_kwargs": { "end": end }, "max_tokens": 400, "seed": 0 });
    let post = |stream: bool| {
        served.client.post(
            "/v1/chat/completions",
            &with(with(request.clone(), more.clone()), json!({ "stream": stream })),
        )
    };
    let read = |parts: Vec<&Json>| {
        let text = |key: &str| String::from_iter(parts.iter().filter_map(|it| it[key].as_str()));
        let calls = parts.iter().filter_map(|it| it["tool_calls"].as_array()).flatten();
        let calls = calls.map(|it| {
            String::from_iter(
                ["name", "arguments"].map(|key| it["function"][key].as_str().unwrap()),
            )
        });
        [text("reasoning_content"), text("content"), calls.collect()]
    };
    let whole = read(vec![&post(false).json()["choices"][0]["message"]]);
    assert_eq!(
        read(post(true).events().iter().map(|it| &it["choices"][0]["delta"]).collect()),
        whole
    );
    whole
}

fn tool(name: &str, properties: Json) -> Json {
    let required =
        Vec::from_iter(properties.as_object().unwrap().keys().filter(|it| *it != "maybe"));
    let pair = json!({ "type": "object", "properties": { "on": { "type": "boolean" } }, "required": ["on"], "additionalProperties": false });
    let parameters = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false, "$defs": { "pair": pair } });
    json!({ "type": "function", "function": { "name": name, "strict": true, "parameters": parameters } })
}

fn plain_tools(strict: bool) -> Json {
    let mut tools = json!([
        tool("f", json!({ "a": { "type": "string" }, "n": { "type": "integer" } })),
        tool("fg", json!({}))
    ]);
    (0..2).for_each(|at| tools[at]["function"]["strict"] = strict.into());
    tools
}

const CALL: &str = r#"f{"a":"12","n":3}"#;

#[test]
fn a_strict_tool_takes_each_familys_own_calls_and_text_and_no_wrong_call() {
    let format =
        json!({ "type": "json_schema", "json_schema": { "schema": { "enum": [{ "x": 1 }] } } });
    for (sign, _, call) in FORMATS {
        let (drafted, wrong) =
            (format!("<think>{call}?</think>\n\n{call}"), call.replace('3', "\"x\""));
        let (_sandbox, served) = serving(
            &format!("{sign} </think>"),
            &[],
            &[call, &drafted, "Hello", &wrong, r#"{"x": 1}"#],
        );
        let [strict, loose] = [true, false]
            .map(|it| json!({ "tools": plain_tools(it), "temperature": 0, "max_tokens": 4 }));
        let formatted = with(loose.clone(), json!({ "response_format": format }));
        for request in [&strict, &loose, &formatted] {
            assert_eq!(ask(&served, "«0»", request.clone()), ["", "", CALL], "{sign}");
            assert_eq!(
                ask(&served, "«1»", request.clone()),
                [&format!("{call}?"), "", CALL],
                "{sign}"
            );
        }
        assert_eq!(ask(&served, "«2»", strict.clone()), ["", "Hello", ""], "{sign}");
        assert_eq!(ask(&served, "«4»", formatted.clone()), ["", r#"{"x": 1}"#, ""], "{sign}");
        assert!(!ask(&served, "«2»", formatted)[1].contains("Hello"), "{sign}");
        assert!(
            ask(&served, "«3»", loose)[2].contains('x')
                && !ask(&served, "«3»", strict)[2].contains('x'),
            "{sign}"
        );
    }
}

#[test]
fn random_tokens_make_a_fitting_call_of_an_allowed_tool_in_each_format() {
    let properties = json!({
        "code": { "type": "string", "pattern": "^[0-9]{2}$" }, "kind": { "enum": ["7", "a b"] }, "maybe": { "type": "null" },
        "n": { "type": "integer", "minimum": 1, "maximum": 3 }, "pair": { "$ref": "#/$defs/pair" },
    });
    let allowed = json!({ "type": "allowed_tools", "allowed_tools": { "mode": "required", "tools": [{ "type": "function", "function": { "name": "fg" } }] } });
    let request =
        json!({ "tools": [tool("f", json!({})), tool("fg", properties)], "tool_choice": allowed });
    let channels: &[&str] =
        &["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>"];
    let all = FORMATS.map(|it| (it.0, it.1, "")).into_iter().chain([(
        "<|channel|> #}<|start|>assistant{#",
        channels,
        "x",
    )]);
    for (sign, specials, end) in all {
        let (_sandbox, served) = serving(sign, specials, &[]);
        for seed in 0..4 {
            // It soon ends a thought.
            let bias = if end.is_empty() { json!({}) } else { json!({ "290": 5 }) };
            let [_, content, call] = ask(
                &served,
                end,
                with(request.clone(), json!({ "seed": seed, "logit_bias": bias })),
            );
            let got: Json = serde_json::from_str(
                call.strip_prefix("fg").unwrap_or_else(|| panic!("{sign}: {content}")),
            )
            .unwrap();
            let fits =
                got["code"].as_str().is_some_and(|it| it.len() == 2 && it.parse::<u8>().is_ok())
                    && (got["kind"] == "7" || got["kind"] == "a b")
                    && (1..=3).any(|it| got["n"] == it)
                    && got["maybe"].is_null()
                    && got["pair"]["on"].is_boolean();
            assert!(fits && content.is_empty(), "{sign}: {content} {call}");
        }
    }
}

#[test]
fn a_schema_holds_only_the_answer_after_a_thought() {
    let format = json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": { "const": [1] } } }, "temperature": 0 });
    let (_sandbox, served) = serving("</think>", &[], &["<think>Hm.</think>"]);
    assert_eq!(ask(&served, "«0»", format.clone()), ["Hm.", "[1]", ""]);

    // Tags that are special tokens, of which the template writes the first.
    let sandbox = scripted(
        "{{ messages[-1].content }}<|channel>thought\n\n",
        &["<|channel>", "<channel|>"],
        &[],
    );
    let served = Served::new(&sandbox, "m.zmlc");
    let [thought, content, _] =
        ask(&served, "", with(format, json!({ "temperature": 1, "logit_bias": { "289": 2.5 } })));
    assert!(
        !thought.is_empty() && !thought.contains("channel") && content == "[1]",
        "{thought:?} {content:?}"
    );
}
