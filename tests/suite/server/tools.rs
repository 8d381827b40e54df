//! From what a model writes to the calls that a client gets.

use zmlc::text::Message;

use super::*;

/// Has a model with this template write each text for its request, and gives the content and the arguments of the calls.
/// A stream must give the same.
fn answers(template: &str, cases: &[(Json, &str)]) -> Vec<(String, Vec<String>)> {
    // Each text is one more token of the vocabulary, which a bias then chooses.
    let sandbox = with_model("llama3");
    let mut tokenizer: Json =
        serde_json::from_slice(&sandbox.read("model/tokenizer.json")).unwrap();
    let (first, added) = (288, tokenizer["added_tokens"].as_array_mut().unwrap());
    for ((_, text), id) in cases.iter().zip(first..) {
        let token = json!({ "id": id, "content": format!("{text}~"), "special": false });
        added.push(with(added[0].clone(), token));
    }
    sandbox.write("model/tokenizer.json", tokenizer.to_string());
    sandbox.write("model/chat_template.jinja", template);
    edit(&sandbox, "config.json", json!({ "max_position_embeddings": 1024 }));
    sandbox.zmlc("compile model -o m.zmlc --lengths 64 --batches 1").succeeds();
    let served = Served::new(&sandbox, "m.zmlc");
    let read = |parts: Vec<&Json>| {
        let calls = parts.iter().filter_map(|it| it["tool_calls"].as_array()).flatten();
        let arguments = calls.map(|it| it["function"]["arguments"].as_str().unwrap().to_owned());
        (parts.iter().filter_map(|it| it["content"].as_str()).collect(), Vec::from_iter(arguments))
    };
    let answer = |((request, _), id): (&(Json, &str), u32)| {
        let request =
            with(request.clone(), json!({ "logit_bias": { id.to_string(): 100 }, "stop": "~" }));
        let post = |stream: bool| {
            served
                .client
                .post("/v1/chat/completions", &with(request.clone(), json!({ "stream": stream })))
        };
        let (whole, events) = (post(false).json(), post(true).events());
        let answer: (String, _) = read(vec![&whole["choices"][0]["message"]]);
        assert_eq!(read(events.iter().map(|it| &it["choices"][0]["delta"]).collect()), answer);
        for last in [&whole, events.last().unwrap()] {
            let reason = if answer.1.is_empty() { "stop" } else { "tool_calls" };
            assert_eq!(last["choices"][0]["finish_reason"], reason);
        }
        answer
    };
    cases.iter().zip(first..).map(answer).collect()
}

/// The arguments of the calls that a client gets, if a model with this template writes this text.
pub fn arguments(template: &str, request: &Json, written: &str) -> Vec<String> {
    let sandbox = scripted::scripted(&format!("{template}«0»"), &[], &[written]);
    let answer =
        Served::new(&sandbox, "m.zmlc").client.post("/v1/chat/completions", request).json();
    let calls = answer["choices"][0]["message"]["tool_calls"].as_array().into_iter().flatten();
    calls.map(|it| it["function"]["arguments"].as_str().unwrap().into()).collect()
}

#[test]
fn a_client_gets_the_calls_that_were_meant_and_offered() {
    let call = |name: &str, id: &str| {
        format!(r#"<tool_call>{{"name": "{name}", "arguments": {{"id": {id}}}}}</tool_call>"#)
    };
    let long = "123456789012345678901234567890123456789012";
    let texts = [
        format!("<think>{}</think>No.", call("f", "1")),
        call("other", "1"),
        format!("{}\nAnd:\n{}", call("f", "1"), call("f", long)),
        format!("Or {} not", call("f", "2")),
    ];
    let request = |thinks: bool| {
        json!({
            "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 2, "chat_template_kwargs": { "thinks": thinks },
            "tools": [{ "type": "function", "function": { "name": "f" } }],
        })
    };
    let cases = [0, 1, 2, 3].map(|at| (request(at == 3), &*texts[at]));
    let got = answers(&format!("{TOOLS_TEMPLATE}{{% if thinks %}}<think>{{% endif %}}"), &cases);
    let both = vec![r#"{"id":1}"#.into(), format!(r#"{{"id":{long}}}"#)];
    let plain = |at: usize| (texts[at].clone(), Vec::new());
    assert_eq!(
        got,
        [("No.".into(), Vec::new()), plain(1), ("And:".into(), both), Default::default()]
    );
}

#[test]
fn a_long_integer_reaches_the_template_whole() {
    let (sandbox, generator) = (with_files(), Generator::new(&loaded(0)).unwrap());
    let served = Served::new(&sandbox, "tiny.zmlc");
    let long = "-89014103211118510720";
    let tool = json!({ "type": "function", "function": { "name": "f", "default": "N" } });
    let call = json!({ "function": { "name": "f", "arguments": format!(r#"{{"id": {long}}}"#) } });
    let request = json!({
        "messages": [{ "role": "assistant", "tool_calls": [call] }, { "role": "tool", "content": "a" }],
        "tools": [tool], "temperature": 0, "ignore_eos": true, "max_tokens": 9,
    });
    let body = request.to_string().replace("\"N\"", long);
    let answer = served.client.post("/v1/chat/completions", &body).json();

    let mut turns = [Message::assistant(""), Message::new("tool", "a")];
    turns[0].tool_calls.push(zmlc::text::ToolCall::new("", "f", json!({ "id": "N" })));
    let text =
        generator.settings().chat_text(&turns, &zmlc::text::ChatOptions::default().tools([tool]));
    let prompt = generator.tokenizer().encode_bare(&text.unwrap().replace("\"N\"", long)).unwrap();
    assert_eq!(answer["usage"]["prompt_tokens"], prompt.len());
    assert_eq!(answer["choices"][0]["message"]["content"], greedy(&generator, &prompt, 9));
}
