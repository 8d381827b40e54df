//! A child that was forked from a process with a platform.

use std::panic::{AssertUnwindSafe, catch_unwind};

use zmlc::{
    models::{ModelOptions, add_model},
    prelude::*,
    text::{Engine, EngineOptions, GenerateOptions, Generator},
};

use crate::{models::with_model, support::*};

/// In a process of its own, since a fork copies whatever locks the other tests hold.
#[test]
fn it_gets_an_error_from_all_that_it_inherited_and_can_start_afresh() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.command(std::env::current_exe().unwrap(), "--ignored --exact forking::forks");
    assert!(command.succeeds().out.contains("1 passed"));
}

#[test]
#[ignore = "another test runs it"]
#[allow(unsafe_code)]
fn forks() {
    let (platform, mut builder) =
        (Platform::new(&options().threads(2)).unwrap(), Artifact::builder());
    let options = ModelOptions::default().lengths([1]).batches([1]);
    add_model(&mut builder, with_model("llama3").path("model"), &options).unwrap();
    let model = builder.target("portable").unwrap().build().unwrap().load(&platform);
    let engine = Engine::new(&Generator::new(&model).unwrap(), &EngineOptions::default()).unwrap();
    let program = trace_fn(|x| x + 1, shape![1 << 20; f32]).unwrap();
    let (add, x) = (program.compile(&platform).unwrap(), ramp(shape![1 << 20; f32]));
    let result = add.call(&x).unwrap();

    // SAFETY: the other threads are idle, and the child ends without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer, which turns a hang into a failure.
        unsafe { libc::alarm(60) };
        let outcome = catch_unwind(AssertUnwindSafe(move || {
            let cause = "fork before making any platform";
            assert_error(add.call(&x), cause);
            assert_error(result.to_array(), cause);
            assert_error(platform.upload(&x), cause);
            assert_error(program.compile(&platform), cause);
            let again =
                program.compile(&Platform::new(&crate::support::options()).unwrap()).unwrap();
            assert_eq!(again.call(&x).unwrap().to_vec::<f32>().unwrap()[2], 3.0);
            assert_error(engine.generator().logits(&[5]), cause);
            assert_error(engine.submit(&[5], &GenerateOptions::default()), cause);
            drop(model);
        }));
        // SAFETY: nothing is left to do.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = -1;
    // SAFETY: the child is ours.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!((status, add.call(&x).unwrap().to_vec::<f32>().unwrap()[2]), (0, 3.0));
}
