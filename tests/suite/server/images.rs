//! Images in a chat.

use base64::Engine;

use super::*;
use crate::models::families::{cases, fixture};

#[test]
fn a_chat_takes_images_as_data_and_fetches_none() {
    let sandbox = Sandbox::new();
    sandbox
        .zmlc("compile -o m.zmlc --target portable --dtype f32 --lengths 16 --batches 1")
        .arg(fixture("sees_qwen3_vl"))
        .succeeds();
    let (served, run) =
        (Served::new(&sandbox, "m.zmlc"), &cases(&["sees_qwen3_vl"], 2)[0]["runs"][0]);
    let ask = |urls: &[String]| {
        let images = urls.iter().map(
            |url| json!({ "type": "image_url", "image_url": { "url": url, "detail": "auto" } }),
        );
        let content = Vec::from_iter(images.chain([
            json!({ "type": "text", "text": run["arguments"].as_array().unwrap().last() }),
        ]));
        served.client.post("/v1/chat/completions", &json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": 8, "temperature": 0 }))
    };
    let url = |bytes: &[u8]| {
        format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(bytes))
    };
    let files = ["wide.png", "tall.png"].map(|it| std::fs::read(fixture(it)).unwrap());
    let answer = ask(&files.each_ref().map(|it| url(it))).json();
    assert_eq!(answer["choices"][0]["message"]["content"], run["expected"]["text"]);
    assert_eq!(
        answer["usage"]["prompt_tokens"],
        run["expected"]["prompt_ids"].as_array().unwrap().len()
    );

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    ask(&[format!("http://{}/a.png", listener.local_addr().unwrap())]).fails(400, "fetches none");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    ask(&[format!("file://{}", fixture("wide.png").display())]).fails(400, "fetches none");
    ask(&["data:image/png;base64,?".into()]).fails(400, "not base64");
    ask(&[url(&files[0][..200])]).fails(400, "damaged");
    ask(&vec![url(&files[1]); 65]).fails(400, "at most 64 images");
}
