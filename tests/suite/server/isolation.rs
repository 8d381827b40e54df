//! One client can neither watch nor hold up another.

use super::*;
use crate::models::families::compiled;

#[test]
fn keys_and_salts_keep_prefixes_apart() {
    let sandbox = with_files();
    sandbox.write("keys", "ada\r\n\r\nbob\r\n");
    sandbox.write("more", "cyd");
    for flags in ["", "--parallel 1"] {
        let served = Served::new(
            &sandbox,
            &format!("tiny.zmlc --api-key-file keys --api-key-file more {flags}"),
        );
        let post = |key: &str, salt: Option<&str>| {
            let request =
                with(completion(vec![70; 65], 1), json!({ "cache_salt": salt })).to_string();
            let header = format!("Authorization: Bearer {key}\r\n");
            Response::read(served.client.send("POST /v1/completions", &header, request.as_bytes()))
        };
        let callers = [
            ("ada", None),
            ("bob", None),
            ("cyd", None),
            ("ada", Some("1")),
            ("bob", Some("1")),
            ("bob", Some("2")),
        ];
        for (key, salt) in callers {
            let cached =
                || post(key, salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take();
            assert_eq!([cached(), cached()], [0, 64], "{key} with {salt:?}");
        }
        post("ada", Some("")).fails(400, "cache_salt");
        post("", None).fails(401, "API key");
    }
}

#[test]
fn streams_that_nobody_reads_leave_their_places() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "tiny.zmlc --parallel 2 --idle-timeout 1000");
    let client = served.client;
    let request = with(completion("the", 60_000), json!({ "stream": true, "logprobs": 20 }));
    let unread =
        [(); 2].map(|()| client.send("POST /v1/completions", "", request.to_string().as_bytes()));
    eventually(|| client.metric("zmlc_requests_in_flight") == 2.0);
    client.post("/v1/completions", &completion("a", 3)).json();
    eventually(|| client.metric("zmlc_generations_running") == 0.0);
    let paused_at = client.metric("zmlc_generated_tokens_total");
    assert!(client.metric("zmlc_requests_in_flight") == 2.0 && paused_at < 30_000.0, "{paused_at}");

    // One that is read again goes on.
    let events = BufReader::new(&unread[0]).lines().map(Result::unwrap);
    let events = events.filter(|it| it.starts_with("data: "));
    assert_eq!(events.take(paused_at as usize).count(), paused_at as usize);
}

#[test]
fn a_transcription_stops_when_its_client_leaves() {
    let sandbox = compiled("whisper", "");
    let served = Served::new(&sandbox, "m.zmlc");
    let send = |seconds: u32| {
        let (rate, len) = (16_000u32, 16_000 * seconds);
        let format = [16, 1 << 16 | 1, rate, rate, 8 << 16 | 1].map(u32::to_le_bytes).concat();
        let body = [
            b"--cut\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\nRIFF".as_slice(),
            &(len + 36).to_le_bytes(),
            b"WAVEfmt ",
            &format,
            b"data",
            &len.to_le_bytes(),
            &vec![128; len as usize],
            b"\r\n--cut--\r\n",
        ];
        let kind = "Content-Type: multipart/form-data; boundary=cut\r\n";
        served.client.send("POST /v1/audio/transcriptions", kind, &body.concat())
    };
    let (long, steps) = (send(600), || served.client.metric("zmlc_steps_total"));
    eventually(|| steps() > 0.0);
    drop(long);
    // The next has its turn only once the first has ended.
    Response::read(send(1)).json();
    // Each of the 600 windows takes a call for its spectrogram, one to encode it, and several to decode.
    assert!(steps() < 4.0 * 600.0, "{}", steps());
}

#[test]
fn a_deep_schema_is_refused_and_the_server_goes_on() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "tiny.zmlc");
    let chained_schema = |len: usize| {
        let link = |at: usize| json!({ "$ref": format!("#/$defs/{at}") });
        json!({ "$ref": "#/$defs/0", "$defs": Json::from_iter((1..len).map(link).chain([json!({ "type": "null" })])) })
    };
    let post = |more: Json| {
        let request = json!({ "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 9 });
        served.client.post("/v1/chat/completions", &with(request, more))
    };
    let format = |len| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": chained_schema(len) } } });
    post(format(2000)).fails(400, "more than 1500 deep");
    let tool = json!({ "type": "function", "function": { "name": "f", "parameters": chained_schema(2000) } });
    post(json!({ "tools": [tool], "tool_choice": "required" })).fails(400, "more than 1500 deep");
    assert_eq!(post(format(1000)).json()["choices"][0]["message"]["content"], "null");
}
