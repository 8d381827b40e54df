//! What an import gives.

use zmlc::runtime::custom::{Taps, Tolerance};

use super::*;
use crate::support::{Expect, Sandbox, assert_error, cpu, vector};

#[test]
fn the_command_gives_buckets_that_share_their_weights_and_take_any_size() {
    let sandbox = Sandbox::new();
    // It is known by its content.
    sandbox.write("model.bin", stored_layer());
    let flags =
        "--dim batch=2 --dim length=1,4 --batch batch --pad length --tap /fc/MatMul_output_0";
    sandbox.zmlc(&format!("compile model.bin -o m.zmlc {flags}")).succeeds();
    let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
    assert_eq!(Vec::from_iter(artifact.weights().map(|it| it.0)), ["onnx::w"]);
    assert_eq!(artifact.entries().next().unwrap().buckets().len(), 2);

    Weights::from_arrays([("x", ramp(shape![5, 3, 4; f32]))]).save(sandbox.path("x.npy")).unwrap();
    sandbox.zmlc("run m.zmlc --input x.npy --output y.npz").succeeds();
    let results = Weights::open(sandbox.path("y.npz")).unwrap();
    for name in ["out", "/fc/MatMul_output_0"] {
        assert_eq!(
            results.read(name).unwrap(),
            Array::new(shape![5, 3, 3; f32], &layer_results(15)).unwrap()
        );
    }
    sandbox
        .zmlc("compile model.bin -o m.zmlc --quantize q4_0")
        .fails(&["does not apply to an ONNX model"]);
}

/// Where another size is equal to a dimension's only one, the file does not say which is which.
#[test]
fn a_dimension_of_one_size_is_followed_into_the_outputs() {
    let x = value("x", FLOAT, "n 3");
    let build = |nodes: &[&str]| {
        let mut builder = Artifact::builder();
        import(&model(std::slice::from_ref(&x), &[], nodes, "y"), &["n=3"])?
            .add_to(&mut builder, "main");
        builder.pad("n").platform(cpu()).build()
    };
    let entry = build(&["y = Transpose x"]).unwrap().load(cpu()).entry_point("main").unwrap();
    let turned = entry.call(ramp(shape![2, 3; f32])).unwrap().to_array().unwrap();
    assert_eq!(turned, Array::new(shape![3, 2; f32], &[0f32, 3.0, 1.0, 4.0, 2.0, 5.0]).unwrap());
    assert_error(
        build(&["s = Shape x", "n = ReduceProd s", "y = Reshape x n"]),
        "output `y` cannot be cut back",
    );
}

#[test]
fn shapes_are_computed_while_importing_and_leave_no_ops() {
    let nodes = [
        "s = Shape x",
        "n = ReduceProd s",
        "half = Div n two",
        "to = Mul half one",
        "all = Add to half",
        "y = Reshape x all",
    ];
    let constants = [tensor("two", &vector(&[2i64])), tensor("one", &vector(&[1i64]))];
    let imported =
        import(&model(&[value("x", FLOAT, "? 2")], &constants, &nodes, "y"), &["x:0=3"]).unwrap();
    let program = &imported.programs()[0];
    assert_eq!(program.signature().outputs()[0].shape, shape![6; f32]);
    assert_eq!(program.stablehlo().unwrap().matches("\"stablehlo.").count(), 1);
}

#[test]
fn nodes_may_come_in_any_order_and_unused_ones_do_not_count() {
    let nodes = ["y = Neg t", "dead = NonZero x", "t = Add x x"];
    let imported = import(&model(&[value("x", FLOAT, "2")], &[], &nodes, "y x y"), &[]).unwrap();
    let results =
        imported.programs()[0].compile(cpu()).unwrap().call(vector(&[1f32, 2.0])).unwrap();
    assert_eq!(results.get("y").unwrap().to_vec::<f32>().unwrap(), [-2.0, -4.0]);
    assert_eq!(results.get("x").unwrap().to_vec::<f32>().unwrap(), [1.0, 2.0]);
}

#[test]
fn arrays_are_read_in_every_way_that_they_are_stored() {
    let read = |graph: Message| {
        let imported = import(&model_of(graph, 21), &[]).unwrap();
        let program = imported.programs()[0].compile(cpu()).unwrap();
        let results =
            program.bind(&cpu().upload(imported.weights()).unwrap()).unwrap().call(()).unwrap();
        results.to_vec::<f32>().unwrap()
    };
    let to_floats = [node("y = Cast w").with("to", message().int(3, FLOAT))];
    let dense = |tensor: Message| read(graph(&[], &[tensor], &to_floats, "y"));
    assert_eq!(
        dense(header("w", FLOAT, [2]).bytes(4, vector(&[1.5f32, -2.0]).bytes())),
        [1.5, -2.0]
    );
    assert_eq!(dense(header("w", INT64, [2]).int(7, -3).int(7, 4)), [-3.0, 4.0]);
    // f16, i8 and pairs of i4 all lie in the list of i32.
    assert_eq!(dense(header("w", 10, [1]).int(5, 0x3e00)), [1.5]);
    assert_eq!(dense(header("w", 3, [2]).int(5, -5).int(5, 6)), [-5.0, 6.0]);
    assert_eq!(dense(header("w", 22, [3]).int(5, 0xf1).int(5, 0x07)), [1.0, -1.0, 7.0]);
    let places = Array::new(shape![2, 2; i64], &[0i64, 1, 1, 4]).unwrap();
    let sparse = message()
        .bytes(1, tensor("w", &vector(&[7f32, 8.0])))
        .bytes(2, tensor("", &places))
        .int(3, 2)
        .int(3, 5);
    assert_eq!(
        read(graph(&[], &[], &to_floats, "y").bytes(15, sparse)),
        [0.0, 7.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 8.0]
    );
}

#[test]
fn a_fixed_input_is_a_constant_that_shapes_may_depend_on() {
    let sandbox = Sandbox::new();
    let inputs = [value("x", FLOAT, "6"), value("to", INT64, "2")];
    sandbox.write("m.onnx", model(&inputs, &[], &["size = Abs to", "y = Reshape x size"], "y"));
    sandbox.zmlc("compile m.onnx -o m.zmlc").succeeds();
    let entry = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu()).entry("main").unwrap();
    let reshaped = |to: [i64; 2]| entry.call((ramp(shape![6; f32]), vector(&to)));
    assert_eq!(reshaped([3, -2]).unwrap().to_array().unwrap(), ramp(shape![3, 2; f32]));
    crate::support::assert_error(reshaped([4, 2]), "the Reshape node `Y`");
    for (name, array) in [("wrong.npz", vector(&[2i32, 3])), ("to.npz", vector(&[-2i64, 3]))] {
        Weights::from_arrays([("to", array)]).save(sandbox.path(name)).unwrap();
    }
    sandbox
        .zmlc("compile m.onnx -o m.zmlc --fix wrong.npz")
        .fails(&["input `to`: it is i64, but the array that fixes it is i32[2]"]);
    sandbox.zmlc("compile m.onnx -o m.zmlc --fix to.npz").succeeds();
    let entry = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu()).entry("main").unwrap();
    assert_eq!(
        entry.call(ramp(shape![6; f32])).unwrap().to_array().unwrap(),
        ramp(shape![2, 3; f32])
    );
}

#[test]
fn taps_find_the_first_value_that_differs() {
    let (sandbox, taps) = (Sandbox::new(), Taps::new());
    let options = ImportOptions::default().dims(Dims::parse(["batch=1", "length=2"]).unwrap());
    let imported =
        Model::from_bytes(stored_layer().0).unwrap().import(&options.taps(true)).unwrap();
    let program = imported.programs()[0].compile(cpu()).unwrap().bind_op(taps.clone()).unwrap();
    program
        .bind(&cpu().upload(imported.weights()).unwrap())
        .unwrap()
        .call(ramp(shape![1, 2, 4; f32]))
        .unwrap();

    let right = Array::new(shape![2, 3; f32], &layer_results(2)).unwrap();
    let reference = [("/fc/MatMul_output_0", right), ("out", ramp(shape![2, 3; f32]))];
    Weights::from_arrays(reference).save(sandbox.path("reference")).unwrap();
    let outcome = taps.compare(sandbox.path("reference"), Tolerance::default());
    assert_error(outcome, "the last tap that matched is `/fc/MatMul_output_0`");
}

#[test]
fn xla_knows_each_op_by_its_node() {
    let mut builder = Artifact::builder();
    import(&stored_layer(), &["batch=1", "length=1"]).unwrap().add_to(&mut builder, "main");
    let artifact = builder.platform(cpu()).build().unwrap();
    let text = artifact.entries().next().unwrap().buckets().next().unwrap().stablehlo().unwrap();
    // An op that XLA must refuse, at the node's location.
    let damaged = String::from_utf8_lossy(&text).replace("stablehlo.maximum", "stablehlo.and");
    assert_error(Program::from_stablehlo(damaged, cpu()), "the Relu node `OUT`");
}

#[test]
fn each_call_of_a_function_decodes_its_own_blocks() {
    // One Q8_0 block whose scale is 1.
    let block = |name, code: u8| {
        header(name, UINT8, [34]).bytes(9, [&[0x00, 0x3c][..], &[code; 32]].concat())
    };
    let decode = node("values = DequantizePacked blocks")
        .with("format", message().bytes(4, "gguf:q8_0"))
        .with("shape", message().int(8, 32));
    let function = message().bytes(1, "Decode").bytes(4, "blocks").bytes(5, "values");
    let nodes = ["p = own.Decode a", "q = own.Decode b", "r = Sub p q", "y = Add x r"];
    let model = model(&[value("x", FLOAT, "32")], &[block("a", 7), block("b", 2)], &nodes, "y")
        .bytes(25, function.bytes(7, decode).bytes(10, "own"));
    let mut builder = Artifact::builder();
    import(&model, &[]).unwrap().add_to(&mut builder, "main");
    let entry = builder.platform(cpu()).build().unwrap().load(cpu()).entry_point("main").unwrap();
    assert_eq!(entry.call(vector(&[0f32; 32])).unwrap().to_vec::<f32>().unwrap(), [5.0; 32]);
}

#[test]
fn classical_models_name_their_strings_and_give_a_map_as_a_matrix() {
    let x = [value("x", FLOAT, "2 2")];
    let labelled = |text: &str| {
        model_of(
            graph(
                &x,
                &[],
                &[node(text).with("classlabels_strings", message().each(9, ["no", "yes"]))],
                "y",
            ),
            18,
        )
    };
    crate::support::assert_error(
        import(&labelled("y z = ai.onnx.ml.LinearClassifier x"), &[]),
        "`classlabels_strings` has strings",
    );
    let program = import(&labelled("y = ai.onnx.ml.ZipMap x"), &[]).unwrap().programs()[0]
        .compile(cpu())
        .unwrap();
    assert_eq!(
        program.call(ramp(shape![2, 2; f32])).unwrap().to_array().unwrap(),
        ramp(shape![2, 2; f32])
    );
}
