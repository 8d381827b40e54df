//! A model that says what its template tells it to.

use super::*;

const VOCABULARY: usize = 352;

/// A Llama `m.zmlc` whose next token follows from its last alone. After the cue `«I»` it says text I, which is one token, and ends.
/// If that is not allowed, it says the last text. After any other token it has no preference.
pub(super) fn scripted(template: &str, specials: &[&str], texts: &[&str]) -> Sandbox {
    let sandbox = with_model("llama3");
    let mut tokenizer: Json =
        serde_json::from_slice(&sandbox.read("model/tokenizer.json")).unwrap();
    let (mut head, added) =
        (vec![0f32; VOCABULARY * VOCABULARY], tokenizer["added_tokens"].as_array_mut().unwrap());
    let pairs = texts
        .iter()
        .enumerate()
        .flat_map(|(at, &text)| [(format!("«{at}»"), false), (text.into(), false)]);
    for ((content, special), id) in
        pairs.chain(specials.iter().map(|&it| (it.into(), true))).zip(288..)
    {
        added.push(with(
            added[0].clone(),
            json!({ "id": id, "content": content, "special": special }),
        ));
        if id < 288 + 2 * texts.len() {
            head[if id % 2 == 0 { id + 1 } else { 1 } * VOCABULARY + id] = 3.0;
            head[(287 + 2 * texts.len()) * VOCABULARY + id] += 1.5 * f32::from(id % 2 == 0);
        }
    }
    let square = |values: &[f32]| Array::new(shape![VOCABULARY, VOCABULARY; f32], values).unwrap();
    let identity = Vec::from_iter((0..head.len()).map(|at| f32::from(at % (VOCABULARY + 1) == 0)));
    let mut weights = vec![
        ("model.embed_tokens".to_owned(), square(&identity)),
        ("lm_head".into(), square(&head)),
    ];
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        weights.push((format!("model.{norm}"), vector(&[1f32; VOCABULARY])));
    }
    for part in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ] {
        let shape = if ["self_attn.o", "mlp.down"].contains(&part) {
            shape![VOCABULARY, 2; f32]
        } else {
            shape![2, VOCABULARY; f32]
        };
        weights.push((format!("model.layers.0.{part}_proj"), Array::zeros(shape).unwrap()));
    }
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    Weights::from_arrays(weights.into_iter().map(|(name, it)| (name + ".weight", it)))
        .save(sandbox.path("model/model.safetensors"))
        .unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": VOCABULARY, "intermediate_size": 2, "head_dim": 2,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096, "eos_token_id": 1,
    });
    sandbox.write("model/config.json", config.to_string());
    sandbox.write("model/tokenizer.json", tokenizer.to_string());
    sandbox.write("model/chat_template.jinja", template);
    sandbox.zmlc("compile model -o m.zmlc --target portable --lengths 64 --batches 1").succeeds();
    sandbox
}

/// One that calls `weather` if it is offered, and then tells the result. At a high effort, it thinks before it greets.
pub(super) fn assistant() -> Sandbox {
    let template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}\
        {% if messages[-1].role == 'tool' and 'sunny' in messages[-1].content and messages[-2].tool_calls[0].id == messages[-1].tool_call_id %}«0»\
        {% elif tools and tools[0].function.name == 'weather' %}«1»{% elif reasoning_effort == 'high' %}«2»{% else %}«3»{% endif %}";
    let call =
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";
    scripted(
        template,
        &[],
        &[
            "It is sunny.",
            call,
            "<think>\nHm.\n</think>\n\nHello!",
            "Hello.",
            r#"{"kind": "cat", "tame": true}"#,
        ],
    )
}
