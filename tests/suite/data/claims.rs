//! `--batch` and `--pad` on real exports.

use zmlc::{Arg, prelude::*};

use super::data;
use crate::support::*;

fn compile(sandbox: &Sandbox, name: &str, flags: &str) -> std::process::Command {
    let mut command = sandbox.zmlc(&format!("compile -o m.zmlc --target portable {flags}"));
    command.arg(data(&format!("onnx/{name}/model.onnx")));
    command
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn masked_transformers_may_be_padded_and_batched_and_a_bidirectional_lstm_only_batched() {
    let (sandbox, sizes) = (Sandbox::new(), "--dim batch=2 --dim sequence=16 --batch batch");
    for name in ["bert_fused", "llama", "t5_encoder"] {
        compile(&sandbox, name, &format!("{sizes} --pad sequence")).succeeds();
    }
    compile(&sandbox, "lstm", sizes).succeeds();
    compile(&sandbox, "lstm", &format!("{sizes} --pad sequence")).fails(&["at the LSTM node"]);
    compile(&sandbox, "lstm", "--dim batch=1 --dim sequence=1 --batch sequence")
        .fails(&["`sequence` cannot be a batch"]);
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn a_dynamically_quantized_row_gets_the_answer_that_it_gets_alone() {
    let sandbox = Sandbox::new();
    let inputs = Weights::open(data("onnx/bert_int8/input1.safetensors")).unwrap();
    let run = |rows: std::ops::Range<usize>| {
        let part = |name: &str| {
            let all = inputs.read(name).unwrap();
            let values = all.scalars().skip(16 * rows.start).take(16 * rows.len());
            Array::from_scalars(shape![rows.len(), 16; all.dtype()], values).unwrap()
        };
        let model = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu());
        let args = Arg::named(inputs.iter().map(|(name, _)| (name, part(name))));
        model.entry_point("main").unwrap().call(args).unwrap().to_vec::<f32>().unwrap()
    };
    compile(&sandbox, "bert_int8", "--dim batch=1 --dim sequence=16").succeeds();
    let alone = [run(0..1), run(1..2), run(2..3)].concat();
    compile(&sandbox, "bert_int8", "--dim batch=4 --dim sequence=16 --batch batch").succeeds();
    assert_close(&run(0..3), &alone, 1e-5);
    compile(&sandbox, "bert_int8", "--dim batch=1 --dim sequence=16 --pad sequence")
        .fails(&["cannot be padded", "at the DynamicQuantizeLinear node"]);
}
