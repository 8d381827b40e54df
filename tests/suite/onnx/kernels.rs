//! Operators whose whole work one kernel takes over, against the same programs without kernels.

use super::*;
use crate::{
    kernels::{both_ways, noise},
    support::{assert_close, assert_error, cpu},
};

/// Gives the kernel calls.
fn calls(model: &Message, inputs: &[Array], tolerance: f32) -> String {
    let imported = import(model, &[]).unwrap();
    let ([got, expected], calls) = both_ways(&imported.programs()[0], imported.weights(), inputs);
    assert_close(&got, &expected, tolerance);
    calls.join("\n")
}

fn text(value: &str) -> Message {
    message().bytes(4, value).int(20, 3)
}

fn number(value: i64) -> Message {
    message().int(3, value).int(20, 2)
}

#[test]
fn a_recurrent_layer_is_one_call_for_each_direction() {
    let cases = [
        ("y h c = LSTM x w r b  first first", 4, "2 x lstm, 5 steps of 20"),
        ("y h = GRU x w r b  first", 3, "2 x gru, 5 steps of 20"),
        ("y h = RNN x w r", 1, "2 x plain, 5 steps of 20"),
    ];
    for (line, gates, wanted) in cases {
        let shapes = [
            ("w", shape![2, gates * 20, 7; f32]),
            ("r", shape![2, gates * 20, 20; f32]),
            ("b", shape![2, gates * 40; f32]),
        ];
        let weights = Vec::from_iter(
            (2..).zip(shapes).map(|(seed, (name, shape))| tensor(name, &noise(seed, shape))),
        );
        let layer = node(line).with("direction", text("bidirectional"));
        let layer = if gates == 3 { layer.with("linear_before_reset", number(1)) } else { layer };
        let inputs = [value("x", FLOAT, "5 3 7"), value("first", FLOAT, "2 3 20")];
        let model = |layer| {
            model_of(graph(&inputs, &weights, &[layer], line.split_once(" =").unwrap().0), 18)
        };
        let inputs = [noise(0, shape![5, 3, 7; f32]), noise(1, shape![2, 3, 20; f32])];
        let own = calls(&model(layer.clone()), &inputs, 2e-5);
        assert!(own.contains(wanted), "{own}");

        let clipped = layer
            .with("clip", Message([&[2 << 3 | 5][..], &0.5f32.to_le_bytes()].concat()).int(20, 1));
        let own = calls(&model(clipped), &inputs, 2e-5);
        assert!(!own.contains("steps of"), "{own}");
    }
}

#[test]
fn a_convolution_of_integers_that_is_only_cast_is_one_call() {
    let bytes = |seed: u64, len: usize| {
        Vec::from_iter(
            noise(seed, shape![len; f32]).scalars().map(|it| (it.to_f64() * 127.0 + 128.0) as u8),
        )
    };
    let weights = [
        header("w", UINT8, [8, 64, 3, 3]).bytes(9, bytes(1, 8 * 64 * 9)),
        header("zero", UINT8, []).bytes(9, [121]),
    ];
    let nodes =
        [node("sums = ConvInteger x w zero zero"), node("y = Cast sums").with("to", number(FLOAT))];
    let model =
        |outputs| model_of(graph(&[value("x", UINT8, "1 64 6 6")], &weights, &nodes, outputs), 18);
    let x = [Array::from_bytes(shape![1, 64, 6, 6; u8], bytes(2, 64 * 36)).unwrap()];
    let own = calls(&model("y"), &x, 0.0);
    assert!(own.contains("1 x conv u8[8, 64, 3, 3]"), "{own}");
    // Integers that leave the model keep their type.
    let both = import(&model("sums y"), &[]).unwrap();
    assert_eq!(both.programs()[0].signature().outputs()[0].shape.dtype(), DType::I32);
    calls(&model("sums y"), &x, 0.0);
}

#[test]
fn the_tables_of_a_recommender_share_a_call_and_each_has_its_own_limit() {
    let mut weights = vec![
        tensor("small", &noise(1, shape![5, 4; f32])),
        tensor("large", &noise(2, shape![9, 4; f32])),
    ];
    weights.extend([tensor("zero", &Array::scalar(0i64)), tensor("one", &Array::scalar(1i64))]);
    let column = |line| node(line).with("axis", number(1));
    let nodes = [
        column("i = Gather ids zero"),
        column("j = Gather ids one"),
        node("a = Gather small i"),
        node("b = Gather large j"),
    ];
    let model = model_of(graph(&[value("ids", INT64, "3 2")], &weights, &nodes, "a b"), 18);
    let ids = |all: [i64; 6]| Array::new(shape![3, 2; i64], &all).unwrap();
    assert_eq!(
        calls(&model, &[ids([4, 8, -5, -9, 0, 5])], 0.0),
        "1 x embedding f32[5, 4] and 1 more"
    );

    let imported = import(&model, &[]).unwrap();
    let params = cpu().upload(imported.weights()).unwrap();
    let bound = imported.programs()[0].compile(cpu()).unwrap().bind(&params).unwrap();
    for (all, problem) in [
        ([0, 0, 0, 0, 5, 0], "5 in input `ids` is outside a table of size 5"),
        ([0, 9, 0, 0, 0, 0], "size 9"),
    ] {
        assert_error(bound.call(ids(all)), problem);
    }
}

#[test]
fn the_command_calibrates_and_checks() {
    let (sandbox, weights) = (Sandbox::new(), [tensor("w", &noise(1, shape![32, 24; f32]))]);
    sandbox
        .write("m.onnx", model(&[value("x", FLOAT, "4 32")], &weights, &["y = MatMul x w"], "y").0);
    for (file, shape) in [("many", shape![30, 32; f32]), ("one", shape![4, 32; f32])] {
        Weights::from_arrays([("x", noise(2, shape))]).save(sandbox.path(file)).unwrap();
    }
    sandbox
        .zmlc("compile m.onnx -o m.zmlc --precision bf16 --calibrate many")
        .fails(&["needs --precision int8"]);
    sandbox
        .zmlc("compile m.onnx -o many --precision int8 --calibrate many")
        .fails(&["also an input"]);
    sandbox
        .zmlc("compile m.onnx -o m.zmlc --precision int8 --calibrate many --calibrate one")
        .succeeds();
    sandbox.zmlc("check m.zmlc --input one --tolerance 0.03").succeeds();
    assert!(sandbox.zmlc("check m.zmlc --input one").succeeds().out.contains("8 bits or fewer"));
    sandbox
        .zmlc("check m.zmlc --input one --tolerance 0.0001")
        .fails(&["differs from its plain form"]);
}
