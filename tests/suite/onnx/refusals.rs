//! Models that cannot be imported.

use super::*;
use crate::support::{assert_error, vector};

fn x() -> [Message; 1] {
    [value("x", FLOAT, "2 3")]
}

#[test]
fn one_message_lists_every_operator_and_dimension() {
    let inputs = [value("x", FLOAT, "batch ? a'b"), value("words", 8, "1")];
    let nodes = [
        "a = StringSplit x",
        "b = StringSplit a",
        "c = my.lab.Thing b",
        "d = ai.onnx.ml.CastMap c",
    ]
    .map(node);
    let last = node("y = Relu d").with("colour", message().int(3, 1));
    let graph = graph(&inputs, &[], &[&nodes[..], &[last]].concat(), "y");
    insta::assert_snapshot!(import(&model_of(graph, 99), &["size=1"]).unwrap_err(), @r"
    cannot import the ONNX model: it has 10 problems
      opset 99 is not supported: export the model with opset 29 or lower
      the attribute `colour` of Relu is not supported: the Relu node `Y`
      the operator CastMap is not supported, since it takes maps: the CastMap node `D`
      the operator StringSplit is not supported, since it takes strings: the StringSplit node `A`, and 1 more
      the operator my.lab.Thing is not supported: the Thing node `C`
      input `words`: the type STRING is not supported
      dimension `batch` of input `x` needs a range or a size: add --dim batch=LOW..HIGH
      dimension `x:1` of input `x` needs a range or a size: add --dim x:1=LOW..HIGH
      dimension `a'b` of input `x` needs a range or a size: add --dim 'a'\''b=LOW..HIGH'
      no input has an open dimension `size`: there are `a'b`, `batch`, `x:1`
    ");
}

#[test]
fn a_mistake_names_its_node() {
    let wrong = model(
        &[x()[0].clone(), value("n", FLOAT, "k")],
        &[],
        &["t = Relu x", "y = MatMul t n"],
        "y",
    );
    insta::assert_snapshot!(import(&wrong, &["k=3,4"]).unwrap_err(), @r"
    cannot import the ONNX model: matmul: axis 1 is 3 on the left but 4 on the right
      left:  f32[2, 3]
      right: f32[4]
      at the MatMul node `Y`
      with the sizes k=4
    ");
    let index = [tensor("at", &vector(&[0i64, 2]))];
    for (nodes, cause) in [
        (&["y = Add x"][..], "the Add node `Y`: input 1: it is missing"),
        (&["y = Add x z"], "the Add node `Y`: `z` is neither an input"),
        (&["y = Gather x at"], "the index 2 is outside axis 0"),
        (&["y = Reshape x at"], "f32[2, 3] cannot become [0, 2]"),
        (&["y z = Relu x"], "its output 1 is not supported"),
        (&["y = Neg t", "t = Neg y"], "a cycle through the Neg node"),
        (&["y = Neg y"], "a cycle through the Neg node `Y`"),
        (&["y = Neg x", "y = Abs x"], "two nodes make `y`"),
        (&["y = SequenceConstruct x"], "output `y`: it is a sequence"),
    ] {
        assert_error(import(&model(&x(), &index, nodes, "y"), &[]), cause);
    }
}

#[test]
fn branches_of_other_ranks_depend_on_the_data() {
    let branch = |nodes: &str| message().bytes(6, graph(&[], &[], &[node(nodes)], "r"));
    let choice = node("y = If c")
        .with("then_branch", branch("r = Neg x"))
        .with("else_branch", branch("r = Shape x"));
    let graph = graph(&[x()[0].clone(), value("c", 9, "")], &[], &[choice], "y");
    assert_error(
        import(&model_of(graph, 18), &[]),
        "numbers of axes, and its shape depends on the data in `c`",
    );
}

fn function(name: &str, nodes: &[String]) -> Message {
    let nodes = nodes.iter().map(|text| node(text));
    message().bytes(1, name).bytes(4, "x").bytes(5, "y").each(7, nodes).bytes(10, "local")
}

#[test]
fn nesting_and_expansion_have_limits() {
    let nested = |depth: usize| {
        let wrap = |inner: Message, _| {
            let empty = message().bytes(6, graph(&[], &[], &[], "x"));
            let choice = node("y = If c")
                .with("then_branch", message().bytes(6, inner))
                .with("else_branch", empty);
            graph(&[], &[], &[choice], "y")
        };
        let outermost = (0..depth).fold(graph(&[], &[], &[node("y = Neg x")], "y"), wrap);
        import(&model_of(outermost.each(11, [x()[0].clone(), value("c", 9, "")]), 18), &[])
    };
    nested(30).unwrap();
    assert_error(nested(31), "nested more than 30 deep");
    assert_error(nested(200), "nested too deeply");

    let calling = |functions: Vec<Message>| {
        import(&model(&x(), &[], &["y = local.f0 x"], "y").each(25, functions), &[])
    };
    assert_error(
        calling(vec![function("f0", &["y = local.f0 x".into()])]),
        "nested more than 30 deep",
    );
    // Each calls the next one twice.
    let doubling = (0..25).map(|at| {
        function(
            &format!("f{at}"),
            &["t = local.NEXT x", "y = local.NEXT t"]
                .map(|it| it.replace("NEXT", &format!("f{}", at + 1))),
        )
    });
    let last = function("f25", &["y = Identity x".into()]);
    assert_error(calling(doubling.chain([last]).collect()), "expands to more than 1048576 nodes");
}

#[test]
fn a_long_chain_needs_no_stack() {
    let nodes = Vec::from_iter((0..20_000).rev().map(|at| format!("v{} = Neg v{at}", at + 1)));
    let chain = model(
        &[value("v0", FLOAT, "1")],
        &[],
        &Vec::from_iter(nodes.iter().map(String::as_str)),
        "v20000",
    );
    assert_eq!(import(&chain, &[]).unwrap().programs()[0].signature().outputs()[0].name, "v20000");
}

#[test]
fn a_call_fails_where_onnx_runtime_would() {
    let mark = message().int(3, 1).int(20, 2);
    let branch = |text| message().bytes(6, graph(&[], &[], &[node(text)], "z"));
    let conditional = node("y = If c")
        .with("then_branch", branch("z = Gather x i"))
        .with("else_branch", branch("z = Identity u"));
    let body = graph(
        &[value("n", INT64, ""), value("go", 9, ""), value("last", FLOAT, "2")],
        &[],
        &["on = Identity go", "at = Add i n", "z = Gather x at"].map(node),
        "on z",
    );
    let outside = |index: i64| format!("the index {index}");
    // With the indices that work, and those that fail.
    let cases = [
        (vec![node("y = Gather x i")], [-4, 3], [0, 4], outside(4)),
        (vec![node("y = Gather x i").with("_nonnegative", mark)], [0, 3], [0, -1], outside(-1)),
        (vec![node("y = Div ten i")], [-3, 2], [1, 0], "divided by zero".into()),
        (vec![node("y = Mod ten i")], [-3, 2], [0, 1], "divided by zero".into()),
        (vec![node("y = GatherElements x i")], [-1, 0], [-5, 0], outside(-5)),
        (vec![node("m = Reshape x wide"), node("y = GatherND m i")], [-1, 3], [1, 0], outside(1)),
        (vec![node("y = ScatterElements x i u")], [-1, 0], [9, 0], outside(9)),
        (
            vec![node("m = Reshape x wide"), node("y = ScatterND m i one")],
            [0, -4],
            [0, 4],
            outside(4),
        ),
        (
            vec![node("s = ReduceSum i"), node("c = Less s ten"), conditional],
            [50, 0],
            [5, 0],
            outside(5),
        ),
        (
            vec![node("y = Loop two  u").with("body", message().bytes(6, body))],
            [2, 0],
            [3, 0],
            outside(4),
        ),
    ];
    let constants = [
        tensor("x", &ramp(shape![4; f32])),
        tensor("u", &ramp(shape![2; f32])),
        tensor("one", &Array::scalar(1f32)),
        tensor("wide", &vector(&[1i64, 4])),
        tensor("two", &Array::scalar(2i64)),
        tensor("ten", &Array::scalar(10i64)),
    ];
    for (nodes, good, bad, cause) in cases {
        let model = model_of(graph(&[value("i", INT64, "2")], &constants, &nodes, "y"), 18);
        let run =
            import(&model, &[]).unwrap().programs()[0].compile(crate::support::cpu()).unwrap();
        run.call(vector::<i64>(&good)).unwrap();
        assert_error(run.call(vector::<i64>(&bad)), &cause);
        assert_error(run.call(vector::<i64>(&bad)), " node `");
    }
}
