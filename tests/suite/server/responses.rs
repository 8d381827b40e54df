//! `/v1/responses`, and the routes for tokens.

use super::{scripted::assistant, *};

/// The response that a stream ends with, whose events must build it up.
fn streamed(response: &Response) -> Json {
    let text = str::from_utf8(&response.body).unwrap();
    let (mut items, mut last) = (Vec::<(String, Json)>::new(), Json::Null);
    for (number, event) in text.split_terminator("\n\n").enumerate() {
        let (name, data) =
            event.strip_prefix("event: ").and_then(|it| it.split_once("\ndata: ")).expect(text);
        last = serde_json::from_str(data).unwrap();
        assert!(
            last["type"] == name
                && last["sequence_number"] == number
                && (number == 0) == (name == "response.created")
        );
        match (name, last["output_index"].as_u64().unwrap_or(0) as usize) {
            ("response.output_item.added", _) => items.push(Default::default()),
            ("response.output_item.done", at) => items[at].1 = last["item"].clone(),
            (_, at) if name.ends_with(".delta") => items[at].0 += last["delta"].as_str().unwrap(),
            _ => {}
        }
    }
    assert!(items.iter().all(|(text, item)| {
        *item.get("arguments").unwrap_or(&item["content"][0]["text"]) == **text
    }));
    assert_eq!(last["response"]["output"], Json::from_iter(items.into_iter().map(|it| it.1)));
    last["response"].take()
}

fn items(response: &Json) -> Vec<String> {
    let each = response["output"].as_array().unwrap().iter();
    each.map(|it| {
        format!(
            "{} {}",
            it["type"].as_str().unwrap(),
            it.get("arguments").unwrap_or(&it["content"][0]["text"]).as_str().unwrap()
        )
    })
    .collect()
}

#[test]
fn a_response_has_thoughts_text_and_calls_and_the_next_goes_on_from_it() {
    let sandbox = assistant();
    let served = Served::new(&sandbox, "m.zmlc");
    let post = |request: &Json| served.client.post("/v1/responses", request);
    let ask = |request: Json| {
        let (whole, last) =
            (post(&request).json(), streamed(&post(&with(request, json!({ "stream": true })))));
        assert_eq!(
            (items(&whole), &whole["status"], &whole["usage"]["total_tokens"]),
            (items(&last), &last["status"], &last["usage"]["total_tokens"])
        );
        last
    };
    let thought =
        ask(json!({ "input": "a", "instructions": "Be kind.", "reasoning": { "effort": "high" } }));
    assert_eq!(items(&thought), ["reasoning Hm.", "message Hello!"]);
    let chat = json!({ "messages": [{ "role": "system", "content": "Be kind." }, { "role": "user", "content": "a" }], "reasoning_effort": "high" });
    let answer = served.client.post("/v1/chat/completions", &chat).json();
    assert_eq!(
        answer["choices"][0]["message"],
        json!({ "role": "assistant", "content": "Hello!", "reasoning_content": "Hm." })
    );
    assert_eq!(answer["usage"]["prompt_tokens"], thought["usage"]["input_tokens"]);
    assert_eq!(
        served.client.post("/tokenize", &chat).json()["count"],
        answer["usage"]["prompt_tokens"]
    );

    let tools = json!([{ "type": "function", "name": "weather", "strict": true, "parameters": { "type": "object" } }]);
    let called =
        ask(json!({ "input": "b", "tools": tools, "previous_response_id": thought["id"] }));
    assert_eq!(items(&called), [r#"function_call {"city":"Oslo"}"#]);
    let result = json!({ "type": "function_call_output", "call_id": called["output"][0]["call_id"], "output": "sunny" });
    let told =
        ask(json!({ "input": [result], "tools": tools, "previous_response_id": called["id"] }));
    let user =
        |text| json!({ "role": "user", "content": [{ "type": "input_text", "text": text }] });
    let all = json!([
        user("a"),
        thought["output"][0],
        thought["output"][1],
        user("b"),
        called["output"][0],
        result
    ]);
    let whole = ask(json!({ "input": all, "tools": tools, "store": false }));
    assert_eq!(
        (items(&told), &told["usage"]["input_tokens"]),
        (vec!["message It is sunny.".into()], &whole["usage"]["input_tokens"])
    );
    assert_eq!(
        served.client.get(&format!("/v1/responses/{}", told["id"].as_str().unwrap())).json(),
        told
    );
    post(&json!({ "input": "a", "previous_response_id": whole["id"] })).fails(400, "no response");

    let format =
        |schema| json!({ "format": { "type": "json_schema", "name": "n", "schema": schema } });
    assert_eq!(
        items(&ask(json!({ "input": "a", "text": format(json!({ "const": [1] })) }))),
        ["message [1]"]
    );
    assert_eq!(
        ask(json!({ "input": "a", "max_output_tokens": 1 }))["incomplete_details"]["reason"],
        "max_output_tokens"
    );
    for (more, param) in [
        (json!({ "input": null }), "input"),
        (json!({ "input": [] }), "input"),
        (json!({ "input": [{ "type": "item_reference", "id": "a" }] }), "input[0]"),
        (
            json!({ "input": [{ "role": "user", "content": [{ "type": "input_file" }] }] }),
            "input[0]",
        ),
        (json!({ "tools": [{ "type": "web_search" }] }), "tools"),
        (json!({ "text": format(json!({ "not": {} })) }), "text.format"),
        (json!({ "reasoning": { "effort": "some" } }), "reasoning.effort"),
        (json!({ "messages": [] }), "messages"),
        (json!({ "background": true }), "background"),
        (json!({ "conversation": "c" }), "conversation"),
        (json!({ "truncation": "auto" }), "truncation"),
    ] {
        assert_eq!(post(&with(json!({ "input": "a" }), more)).fails(400, "")["param"], param);
    }
    assert_eq!(
        served.client.metric(r#"zmlc_requests_total{route="/v1/responses",status="400"}"#),
        12.0
    );
}

#[test]
fn a_key_sees_only_its_own_responses_and_few_are_kept() {
    let sandbox = assistant();
    sandbox.write("keys", "ada\nbob");
    let served = Served::new(&sandbox, "m.zmlc --api-key-file keys --response-store 4000");
    let send = |key: &str, line: &str, body: Json| {
        Response::read(served.client.send(
            line,
            &format!("Authorization: Bearer {key}\r\n"),
            body.to_string().as_bytes(),
        ))
    };
    let make = |key: &str| {
        send(key, "POST /v1/responses", json!({ "input": "a" })).json()["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let status = |key: &str, method: &str, id: &str| {
        send(key, &format!("{method} /v1/responses/{id}"), json!({})).status
    };
    let id = make("ada");
    send("bob", "POST /v1/responses", json!({ "input": "a", "previous_response_id": id }))
        .fails(400, "no response");
    let bobs = [(); 6].map(|()| make("bob"));
    assert_eq!([status("bob", "GET", &bobs[0]), status("bob", "GET", &bobs[5])], [404, 200]);
    let asked = [
        ("eve", "GET"),
        ("bob", "GET"),
        ("bob", "DELETE"),
        ("ada", "GET"),
        ("ada", "DELETE"),
        ("ada", "GET"),
    ];
    assert_eq!(asked.map(|(key, method)| status(key, method, &id)), [401, 404, 404, 200, 200, 404]);
}

#[test]
fn tokens_and_short_embeddings_are_the_models_own() {
    let (sandbox, generator) = (with_files(), Generator::new(&loaded(0)).unwrap());
    let served = Served::new(&sandbox, "tiny.zmlc bert.zmlc");
    let post = |path: &str, more| served.client.post(path, &with(json!({ "model": "tiny" }), more));
    let ids = generator.tokenizer().encode_bare("the thé").unwrap();
    assert_eq!(
        post("/tokenize", json!({ "prompt": "the thé", "add_special_tokens": false })).json()["tokens"],
        json!(ids)
    );
    assert_eq!(post("/detokenize", json!({ "tokens": ids })).json()["prompt"], "the thé");
    post("/detokenize", json!({ "tokens": [9999] })).fails(400, "not in the vocabulary");
    let long = post("/tokenize", json!({ "model": "bert", "prompt": "the ".repeat(999) })).json();
    assert!(long["count"] == 1001 && long["max_model_len"].as_u64() < Some(999));

    let embed = |width: Json| {
        numbers(
            &post(
                "/v1/embeddings",
                json!({ "model": "bert", "input": "the", "dimensions": width }),
            )
            .json()["data"][0]["embedding"],
        )
    };
    let (whole, short) = (embed(Json::Null), embed(8.into()));
    let length = |all: &[f32]| all.iter().map(|it| it * it).sum::<f32>().sqrt();
    let scale = if (length(&whole) - 1.0).abs() < 1e-3 { length(&whole[..8]) } else { 1.0 };
    assert_close(&short, &Vec::from_iter(whole[..8].iter().map(|it| it / scale)), 1e-6);
}
