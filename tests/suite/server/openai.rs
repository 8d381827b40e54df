//! The routes under `/v1`.

use zmlc::text::{ChatOptions, Embedder, Message, ToolCall};

use super::*;

fn chat(more: Json) -> Json {
    with(
        json!({ "model": "tiny", "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 200 }),
        more,
    )
}

#[test]
fn completions_are_the_same_alone_together_and_streamed() {
    let (sandbox, generator) = (with_files(), Generator::new(&loaded(0)).unwrap());
    let served = Served::new(&sandbox, "tiny.zmlc");
    let prompts: Vec<String> =
        (0..12).map(|index| format!("{}{index}", "the cat in ".repeat(3 * index))).collect();
    together(12, |index| {
        let (ids, tokens) = (generator.encode(&prompts[index]).unwrap(), 20 + index);
        let (request, expected) =
            (completion(&*prompts[index], tokens), greedy(&generator, &ids, tokens));
        let whole = served.client.post("/v1/completions", &request).json();
        assert_eq!(
            whole["choices"],
            json!([{ "index": 0, "text": expected, "logprobs": null, "finish_reason": "length" }])
        );
        assert_eq!(
            [&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]],
            [ids.len(), tokens]
        );

        let streaming =
            json!({ "prompt": ids, "stream": true, "stream_options": { "include_usage": true } });
        let mut events = served.client.post("/v1/completions", &with(request, streaming)).events();
        let usage = events.pop().unwrap()["usage"].take();
        assert_eq!(
            events.iter().map(|it| it["choices"][0]["text"].as_str().unwrap()).collect::<String>(),
            expected
        );
        assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], "length");
        assert!(
            usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize + 32
                >= ids.len(),
            "{usage}"
        );
    });

    let several =
        json!({ "prompt": ["a", "the"], "n": 2, "temperature": 2, "seed": -3, "echo": true });
    let [first, again] =
        [(); 2].map(|()| served.client.post("/v1/completions", &several).json()["choices"].take());
    let texts: Vec<&str> = (0..4).map(|index| first[index]["text"].as_str().unwrap()).collect();
    assert!(
        first == again
            && texts[2] != texts[3]
            && texts[1].starts_with('a')
            && texts[2].starts_with("the"),
        "{first}"
    );
    let nothing =
        served.client.post("/v1/completions", &with(completion("a", 0), json!({ "stream": true })));
    assert_eq!(nothing.events().last().unwrap()["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_conversation_with_tools_reaches_the_template_as_text() {
    let (sandbox, generator) = (with_files(), Generator::new(&loaded(0)).unwrap());
    let served = Served::new(&sandbox, "tiny.zmlc");
    let parameters = json!({
        "type": "object", "properties": { "city": { "$ref": "#/$defs/city" } }, "required": ["city"],
        "additionalProperties": false, "$defs": { "city": { "enum": ["Oslo", "Lomé"] } },
    });
    let tools = [json!({ "name": "weather", "parameters": parameters }), json!({ "name": "time" })]
        .map(|function| json!({ "type": "function", "function": function }));
    let messages = json!([
        { "role": "developer", "content": [{ "type": "text", "text": "a" }, { "type": "text", "text": "b</s>" }] },
        { "role": "assistant", "content": null, "refusal": null,
          "tool_calls": [{ "id": "1", "type": "function", "function": { "name": "time", "arguments": "{\"z\":1,\"a\":2}" } }] },
        { "role": "tool", "tool_call_id": "1", "content": "" },
    ]);
    let mut turns = [Message::system("a\nb</s>"), Message::assistant(""), Message::new("tool", "")];
    turns[1].tool_calls.push(ToolCall::new("1", "time", json!({ "z": 1, "a": 2 })));
    let prompt =
        generator.chat_prompt(&turns, &ChatOptions::default().tools(tools.clone())).unwrap();
    let request = chat(
        json!({ "messages": messages, "tools": tools, "temperature": 0, "ignore_eos": true, "max_completion_tokens": 9 }),
    );
    let answer = served.client.post("/v1/chat/completions", &request).json();
    assert_eq!(answer["usage"]["prompt_tokens"], prompt.len());
    assert_eq!(
        answer["choices"][0]["message"],
        json!({ "role": "assistant", "content": greedy(&generator, &prompt, 9) })
    );

    let forced = chat(
        json!({ "tools": tools, "tool_choice": "required", "n": 16, "seed": 1, "temperature": 2 }),
    );
    let choices = served.client.post("/v1/chat/completions", &forced).json()["choices"].take();
    for choice in choices.as_array().unwrap() {
        let Json::Array(calls) = &choice["message"]["tool_calls"] else { panic!("{choice}") };
        let call = format!(
            "{}{}",
            calls[0]["function"]["name"],
            calls[0]["function"]["arguments"].as_str().unwrap()
        );
        assert!(
            [r#""time"{}"#, r#""weather"{"city":"Oslo"}"#, r#""weather"{"city":"Lomé"}"#]
                .contains(&&*call),
            "{call}"
        );
        assert!(
            choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(),
            "{choice}"
        );
    }
}

#[test]
fn embeddings_are_those_of_the_library_whoever_shares_their_batch() {
    let (sandbox, embedder) = (with_files(), Embedder::new(&loaded(1)).unwrap());
    let served = Served::new(&sandbox, "bert.zmlc tiny.zmlc");
    together(16, |index| {
        let texts: Vec<String> =
            (0..1 + 9 * index).map(|at| "the hats of ".repeat((at + index) % 9)).collect();
        let ids: Vec<Vec<u32>> = texts.iter().map(|text| embedder.encode(text).unwrap()).collect();
        let input = if index % 2 == 0 { json!(texts) } else { json!(ids) };
        let answer = served
            .client
            .post("/v1/embeddings", &json!({ "input": input, "dimensions": 80 }))
            .json();
        let got: Json =
            answer["data"].as_array().unwrap().iter().map(|it| it["embedding"].clone()).collect();
        assert_close(&numbers(&got), &embedder.embed(&texts).unwrap().concat(), 1e-5);
        assert_eq!(answer["usage"]["total_tokens"], ids.concat().len());
    });
    assert!(
        served.client.metric("zmlc_batch_requests_sum")
            > served.client.metric("zmlc_batch_requests_count")
    );
}

#[test]
fn whatever_would_change_the_answer_is_refused_by_name() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "tiny.zmlc bert.zmlc --queue 4");
    let (text, embed) =
        (|more| with(completion("a", 1), more), |more| with(json!({ "input": "a" }), more));
    let tool = |function: Json| json!([{ "type": "function", "function": function }]);
    let schema = |schema: Json| json!({ "type": "json_schema", "json_schema": { "name": "x", "schema": schema } });
    let cases = [
        (text(json!({ "prompt": null })), "prompt", "is required"),
        (text(json!({ "prompt": "" })), "prompt", "empty"),
        (text(json!({ "prompt": [] })), "prompt", "has 0 items"),
        (text(json!({ "prompt": ["a", 1] })), "prompt", "expected a string"),
        (text(json!({ "prompt": [304] })), "", "outside the model's vocabulary"),
        (text(json!({ "prompt": vec![7; 65537] })), "", "the context holds 65536"),
        (text(json!({ "max_tokens": -1 })), "max_tokens", "invalid"),
        (text(json!({ "temperature": 3 })), "temperature", "from 0 to 2"),
        (text(json!({ "n": 9 })), "n", "there may be 8"),
        (text(json!({ "best_of": 2 })), "best_of", "not supported"),
        (text(json!({ "suffix": "b" })), "suffix", "not supported"),
        (text(json!({ "echo": true, "logprobs": 1 })), "echo", "not supported"),
        (text(json!({ "mirostat": 2 })), "mirostat", "not supported"),
        (text(json!({ "stop": [""] })), "", "stop string"),
        (text(json!({ "logit_bias": { "999": 1 } })), "", "token 999"),
        (text(json!({ "logit_bias": { "1": 101 } })), "logit_bias", "from -100 to 100"),
        (text(json!({ "model": "bert" })), "model", "served at /v1/embeddings"),
        (chat(json!({ "messages": [] })), "messages", "from 1 to"),
        (
            chat(json!({ "messages": [{ "role": "end", "content": "a" }] })),
            "messages[0]",
            "unknown variant",
        ),
        (chat(json!({ "messages": [{ "role": "user" }] })), "messages[0].content", "required"),
        (
            chat(json!({ "messages": [{ "role": "user", "content": [{ "type": "image_url" }] }] })),
            "messages[0]",
            "image_url",
        ),
        (chat(json!({ "top_logprobs": 2 })), "top_logprobs", "needs `logprobs`"),
        (chat(json!({ "reasoning_effort": "some" })), "reasoning_effort", "one of none"),
        (
            chat(json!({ "response_format": schema(json!({ "not": {} })) })),
            "response_format",
            "cannot be enforced",
        ),
        (
            chat(json!({ "response_format": schema(json!({ "enum": vec![0; 600_000] })) })),
            "response_format",
            "too large",
        ),
        (chat(json!({ "tools": [{ "type": "web_search" }] })), "tools", "the type `function`"),
        (
            chat(
                json!({ "tools": tool(json!({ "name": "f", "strict": true, "parameters": { "not": {} } })) }),
            ),
            "tools",
            "not",
        ),
        (
            chat(json!({ "tools": tool(json!({ "name": "f" })), "tool_choice": "g" })),
            "tool_choice",
            "one of those",
        ),
        (embed(json!({ "dimensions": 81 })), "dimensions", "must be from 1 to 80"),
        (embed(json!({ "input": [[]] })), "input", "empty"),
        (embed(json!({ "input": vec![5; 21] })), "input", "21 tokens"),
        (
            embed(json!({ "input": [[2, 5, 3], [5, 6, 3]] })),
            "input",
            "[2] before a text and [3] after",
        ),
        (embed(json!({ "input": [2, 5] })), "input", "such as tiktoken's"),
        (embed(json!({ "input": [[15339, 1917]] })), "input", "check_embedding_ctx_length=False"),
        (embed(json!({ "encoding_format": "int8" })), "encoding_format", "unknown variant"),
    ];
    for (request, param, cause) in cases {
        let route =
            [("messages", "chat/completions"), ("input", "embeddings"), ("prompt", "completions")];
        let route = route.iter().find(|it| request.get(it.0).is_some()).unwrap().1;
        let error = served.client.post(&format!("/v1/{route}"), &request).fails(400, cause);
        assert_eq!(
            (error["param"].as_str().unwrap_or(""), &error["type"]),
            (param, &json!("invalid_request_error")),
            "{error}"
        );
    }
    for body in [&b"{\"prompt\": "[..], b"[]", b"", b"{\"prompt\": \"caf\xe9\"}"] {
        Response::read(served.client.send("POST /v1/completions", "", body))
            .fails(400, "a JSON object");
    }
    served
        .client
        .post("/v1/completions", &text(json!({ "model": "gpt" })))
        .fails(404, "there are: `tiny`, `bert`");
    served.client.get("/v1/completions").fails(405, "does not take GET");
    served.client.get("/v1/assistants").fails(404, "no path /v1/assistants");

    let harmless = text(
        json!({ "user": "u", "best_of": 1, "suffix": null, "store": false, "seed": u64::MAX }),
    );
    served.client.post("/v1/completions", &format!("\u{feff}{harmless}")).json();
}
