//! The C library as it is installed, with every program under AddressSanitizer.

use std::path::PathBuf;

use zmlc::{
    prelude::*,
    runtime::custom::{CustomOp, In, InOut, OpError, Out},
    text::{ChatOptions, Embedder, GenerateOptions, Generator, Message},
};

use crate::{models::with_model, support::*};

const FLAGS: &str =
    "-g -fsanitize=address,undefined -fno-sanitize-recover=all -Wall -Wextra -Werror -pedantic";

/// Only C has a body for it.
macro_rules! op {
    ($op:ident, $name:literal, $version:literal, $output:ident, $attributes:ty) => {
        struct $op;

        impl CustomOp for $op {
            const NAME: &'static str = $name;
            const VERSION: u32 = $version;
            type Inputs<'a> = In<'a, f32>;
            type Outputs<'a> = $output<'a, f32>;
            type Attributes = $attributes;

            fn cpu(
                &self,
                _: In<'_, f32>,
                _: $output<'_, f32>,
                _: $attributes,
            ) -> Result<(), OpError> {
                Err("it is written in C".into())
            }
        }
    };
}

op!(Scale, "example.scale", 1, Out, f32);
op!(Accumulate, "test.accumulate", 2, InOut, (String, u8));

fn prefix() -> PathBuf {
    std::env::var_os("ZMLC_TEST_C_PREFIX").expect("`make test-c` sets it").into()
}

fn with_llama() -> (Sandbox, Generator) {
    let sandbox = with_model("llama3");
    sandbox.zmlc("compile model -o llama.zmlc --lengths 8 --batches 1,4").succeeds();
    let model = Artifact::open(sandbox.path("llama.zmlc")).unwrap().load(cpu());
    (sandbox, Generator::new(&model).unwrap())
}

#[test]
#[ignore = "needs the installed library"]
fn the_examples_build_with_cmake_and_give_rusts_results() {
    let (sandbox, generator) = with_llama();
    let mut cmake = sandbox.command("cmake", "-B build -S");
    cmake.arg(repository("bindings/c/examples")).env("CMAKE_PREFIX_PATH", prefix());
    cmake.envs([("CFLAGS", FLAGS), ("CXXFLAGS", FLAGS)]).succeeds();
    sandbox.command("cmake", "--build build").succeeds();

    let scale = |x: Tensor| Scale::apply(x + 1, x.shape().clone(), &2.5);
    let programs = [3, 5].map(|len| trace_fn(scale, shape![1, len; f32]).unwrap());
    Artifact::builder().buckets("scale", &programs).write(sandbox.path("m.zmlc")).unwrap();
    let printed = sandbox.command(sandbox.path("build/call"), "m.zmlc").succeeds();
    assert!(printed.out.contains("scale\n  input arg0: f32[1, 5]\n"), "{}", printed.out);
    assert_eq!((printed.out.lines().last(), &*printed.err), (Some("result0 = 2.5 5 7.5"), ""));

    let prompt = generator.chat_prompt(&[Message::user("hat")], &ChatOptions::default()).unwrap();
    let answer = generator.generate(&prompt, &GenerateOptions::default().max_tokens(9)).unwrap();
    let chat = |args| sandbox.command(sandbox.path("build/chat"), args);
    let printed = chat("llama.zmlc hat 9").succeeds();
    assert_eq!(printed.out, answer.collect::<Result<String, _>>().unwrap() + "\n");
    assert_eq!(printed.err, "finished: max_tokens\n");
    let refused = chat("m.zmlc hat").fails(&["custom op `example.scale` is not bound"]);
    assert!(!refused.err.contains("Sanitizer"));
}

#[test]
#[ignore = "needs the installed library"]
fn a_program_that_pkg_config_links_finds_the_headers_promises_kept() {
    let (sandbox, generator) = with_llama();
    let mut flags = sandbox.command("pkg-config", "--cflags --libs zmlc");
    let flags = flags.env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig")).succeeds().out;
    let mut cc = sandbox.command("cc", &format!("-std=c11 -pthread {FLAGS} -o contract"));
    cc.arg(repository("bindings/c/tests/contract.c")).args(flags.split_whitespace()).succeeds();

    let add = |(x, total)| Accumulate::apply(x, total, &("up".into(), 2));
    let program = trace_fn(add, (shape![2048; f32], donated(shape![2048; f32]))).unwrap();
    let program = program.with_input_names(["x", "total"]).unwrap();
    let mut builder = Artifact::builder();
    builder
        .entry("add", &program)
        .target("portable")
        .unwrap()
        .write(sandbox.path("add.zmlc"))
        .unwrap();
    let bert = repository("tests/fixtures/models/bert");
    sandbox.zmlc("compile -o bert.zmlc --lengths 16 --batches 2").arg(bert).succeeds();
    let mut contract = sandbox.command(sandbox.path("contract"), "");
    let printed = contract.env("LD_LIBRARY_PATH", prefix().join("lib")).succeeds();

    let schema = serde_json::json!({"type": "array", "items": {"type": "integer"}});
    let options = GenerateOptions::default().temperature(0.9).top_k(20).seed(7).max_tokens(12);
    let options = options.constraint(&generator.json_schema(&schema).unwrap());
    let text = generator.generate(&generator.prompt("the cat").unwrap(), &options).unwrap();
    let text: String = text.map(Result::unwrap).collect();
    let embedder = Embedder::new(&Artifact::open(sandbox.path("bert.zmlc")).unwrap().load(cpu()));
    let last = embedder.unwrap().embed(["the dog", "the cat"]).unwrap().concat().pop().unwrap();
    assert_eq!((printed.out, &*printed.err), (format!("{text}\n{last:.4}\n"), ""));
}

#[test]
#[ignore = "needs the installed library"]
fn a_host_may_reopen_the_library_fork_during_calls_and_generate_at_exit() {
    let (sandbox, generator) = with_llama();
    let program = trace_fn(|x| x + 1, shape![4; f32]).unwrap();
    Artifact::builder().entry("main", &program).write(sandbox.path("add.zmlc")).unwrap();
    // Without the sanitizers, whose own locks and handlers would be tested instead.
    let mut cc = sandbox.command("cc", "-std=gnu11 -pthread -Wall -Wextra -Werror -o host -I");
    cc.arg(prefix().join("include")).arg(repository("bindings/c/tests/host.c")).succeeds();
    let mut host = sandbox.command(sandbox.path("host"), "");
    let printed = host.arg(prefix().join("lib/libzmlc.so")).succeeds();

    let prompt = generator.chat_prompt(&[Message::user("hat")], &ChatOptions::default()).unwrap();
    let answer = generator.generate(&prompt, &GenerateOptions::default().max_tokens(4)).unwrap();
    let line = answer.collect::<Result<String, _>>().unwrap() + "\n";
    assert_eq!((printed.out, &*printed.err), (line.repeat(3), ""));
}
