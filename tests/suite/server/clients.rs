//! The clients that people use, in tests/clients.

use super::*;

#[test]
#[ignore = "needs ZMLC_TEST_PYTHON with the openai and tritonclient packages"]
fn the_openai_and_triton_packages_pass() {
    let (sandbox, python) = (
        with_files(),
        std::env::var_os("ZMLC_TEST_PYTHON").expect("`make test-data` sets ZMLC_TEST_PYTHON"),
    );
    let mut command = sandbox.zmlc("serve tiny.zmlc bert.zmlc rows.zmlc --port 0");
    command.env("ZMLC_API_KEY", "sesame");
    let (served, generator) = (Served::by(command), Generator::new(&loaded(0)).unwrap());
    let prompt = generator.encode_chat(&[zmlc::text::Message::user("the cat")]).unwrap();
    let vector = zmlc::text::Embedder::new(&loaded(1)).unwrap().embed(["the hats"]).unwrap();
    sandbox.write(
        "expected.json",
        json!({ "chat": greedy(&generator, &prompt, 12), "embedding": vector[0] }).to_string(),
    );
    for script in ["openai_client.py", "triton_client.py"] {
        let mut client = sandbox.command(&python, "");
        client.arg(repository("tests/clients").join(script)).arg(served.client.0.to_string());
        client.env("no_proxy", "*").env("NO_PROXY", "*").succeeds();
    }
}

#[test]
#[ignore = "needs ZMLC_TEST_CLIENTS_PYTHON with the packages of tests/clients/requirements.txt"]
fn thoroughly_agent_frameworks_work_at_their_defaults() {
    let python = std::env::var_os("ZMLC_TEST_CLIENTS_PYTHON")
        .expect("`make test-clients` sets ZMLC_TEST_CLIENTS_PYTHON");
    let (sandbox, whisper) =
        (scripted::assistant(), crate::models::families::compiled("whisper", ""));
    sandbox.write("bert.zmlc", &FILES[1].1);
    sandbox.write("whisper-1.zmlc", whisper.read("m.zmlc"));
    let served = Served::new(
        &sandbox,
        "m.zmlc bert.zmlc whisper-1.zmlc --alias gpt-4o=m --alias text-embedding-3-small=bert",
    );
    let mut client = sandbox.command(&python, "");
    client.arg(repository("tests/clients/frameworks.py")).arg(served.client.0.to_string());
    client.env("no_proxy", "*").env("NO_PROXY", "*").succeeds();
}
