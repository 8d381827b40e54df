//! `#[derive(Module)]`, and mapping weights to fields.

mod ensembles;

use zmlc::prelude::*;

use crate::support::*;

#[derive(Module, Debug)]
struct Dense {
    #[axes(out, d)]
    weight: Tensor,
    #[axes(out)]
    bias: Option<Tensor>,
}

impl Dense {
    fn forward(&self, x: Tensor) -> Tensor {
        let y = x.dot(self.weight, "d");
        self.bias.map_or(y, |bias| y + bias).rename("out", "d")
    }
}

fn weights(tensors: &[(&str, &[usize])]) -> Weights {
    Weights::from_arrays(
        tensors
            .iter()
            .map(|&(name, dims)| (name, ramp(Shape::new(DType::F32, dims.iter().copied())))),
    )
}

fn names(model: &impl Tree) -> Vec<&'static str> {
    model.tensors().into_iter().filter_map(Tensor::weight_name).collect()
}

#[test]
fn fields_map_to_paths() {
    #[derive(Module)]
    struct Pair<T>(T, T);

    #[derive(Module)]
    struct Net {
        layers: Vec<Dense>,
        sequential: Vec<Option<Dense>>,
        gains: [Tensor; 2],
        pair: Pair<Box<Tensor>>,
        absent: Option<Dense>,
        #[module(rename = "transformer.wte")]
        r#in: Dense,
        #[module(tied = "transformer.wte")]
        head: Dense,
        #[module(flatten)]
        own: Dense,
        #[module(skip)]
        calls: usize,
    }

    let mut listed: Vec<String> = (0..11).map(|i| format!("net.layers.{i}.weight")).collect();
    listed.extend(
        ["sequential.0.weight", "sequential.2.weight", "gains.0", "gains.1", "pair.0", "pair.1"]
            .map(|name| format!("net.{name}")),
    );
    listed.extend(
        ["net.transformer.wte.weight", "net.transformer.wte.weight", "net.weight"]
            .map(String::from),
    );
    let all = listed.iter().map(String::as_str).chain(["net.step", "optimizer.lr"]);
    let file = weights(&all.map(|name| (name, &[2, 2][..])).collect::<Vec<_>>());

    let net = Net::from_weights(&file.at("net")).unwrap();
    assert_eq!(names(&net), listed);
    assert_eq!((net.sequential.len(), net.absent.is_none(), net.calls), (3, true, 0));
    assert_eq!(net.unused_weights(&file.at("net")), ["net.step"]);
    assert_eq!(net.unused_weights(&file), ["net.step", "optimizer.lr"]);
}

#[test]
fn a_config_reaches_every_level_and_any_level_may_load_itself() {
    struct Config {
        depth: usize,
        inner: Inner,
    }
    struct Inner {
        width: usize,
        eps: f64,
    }

    #[derive(Module)]
    #[module(config = Config)]
    struct Net {
        #[module(len = config.depth, config = config.inner)]
        blocks: Vec<Block>,
    }

    #[derive(Module)]
    struct Block {
        norm: Norm,
        #[module(map = |gate| Gate { open: !gate.open, ..gate })]
        gate: Gate,
    }

    #[derive(Module)]
    #[module(config = Inner)]
    struct Norm {
        #[axes(d = config.width)]
        weight: Tensor,
        #[module(value = config.eps)]
        eps: f64,
    }

    #[derive(Module)]
    #[module(custom_load)]
    struct Gate {
        level: Tensor,
        #[module(skip)]
        open: bool,
    }

    impl FromWeights<Inner> for Gate {
        fn load(weights: &Weights, config: &Inner) -> zmlc::Result<Gate> {
            Ok(Gate {
                level: Tensor::load(&weights.at("g"), config)?.named(["d"]),
                open: config.width > 8,
            })
        }
    }

    let file = weights(&[
        ("blocks.0.norm.weight", &[4]),
        ("blocks.0.gate.g", &[4]),
        ("blocks.1.norm.weight", &[4]),
    ]);
    let load = |depth, width| {
        Net::from_weights_with(&file, &Config { depth, inner: Inner { width, eps: 0.5 } })
    };
    let Block { norm, gate } = &load(1, 4).unwrap().blocks[0];
    assert_eq!(
        (norm.eps, gate.open, gate.level.to_string().as_str()),
        (0.5, true, "f32[d=4] (blocks.0.gate.g)")
    );
    assert_error(load(2, 4), "no weight `blocks.1.gate.g`");
    assert_error(load(1, 5), "expected: [d=5]\n  found:    f32[4]");
}

#[test]
fn weight_errors_give_the_full_name_and_the_nearest() {
    #[derive(Module, Debug)]
    struct Net {
        fc: Dense,
        layers: Vec<Dense>,
    }
    let error = |file: Weights| Net::from_weights(&file).unwrap_err().to_string();
    insta::assert_snapshot!(error(weights(&[("module.fc.weight", &[2, 3]), ("fc.weigth", &[2, 3])])), @r"
    no weight `fc.weight` in the given arrays
      nearest names: `module.fc.weight` (f32[2, 3]), `fc.weigth` (f32[2, 3])
    ");
    insta::assert_snapshot!(error(weights(&[("m.fc.weight", &[6]), ("m.fc.bias", &[2])]).at("m")), @r"
    weight `m.fc.weight` in the given arrays has the wrong shape
      expected: [out, d]
      found:    f32[6]
      nearest names: `m.fc.bias` (f32[2])
    ");
    assert!(error(weights(&[("fc.weight", &[2, 3])])).contains("no weight `layers.0.weight`"));
    assert!(
        error(weights(&[
            ("fc.weight", &[2, 3]),
            ("layers.0.weight", &[1, 1]),
            ("layers.2.weight", &[1, 1])
        ]))
        .contains("`layers.1.weight`")
    );
}

#[test]
fn binding_checks_names_and_shapes() {
    let model = Dense::from_weights(&weights(&[("weight", &[2, 3])])).unwrap();
    let unbound =
        trace(&model, Dense::forward, shape![d = 3; f32]).unwrap().compile(cpu()).unwrap();
    let bind = |file: Weights| unbound.bind(&cpu().upload(&file).unwrap());
    assert_error(unbound.call(vector(&[1f32; 3])), "weight `weight` is not bound");
    assert_error(
        bind(weights(&[("w", &[2, 3])])),
        "there is no uploaded weight `weight`\n  there are: `w`",
    );
    assert_error(
        bind(weights(&[("weight", &[3, 2])])),
        "weight `weight` must be f32[out=2, d=3], but is f32[3, 2]",
    );
    assert_eq!(
        bind(weights(&[("weight", &[2, 3])]))
            .unwrap()
            .call(vector(&[1f32; 3]))
            .unwrap()
            .to_vec::<f32>()
            .unwrap(),
        [3.0, 12.0]
    );
}

#[test]
fn identical_layers_share_one_function() {
    #[derive(Module)]
    struct Stack {
        layers: Vec<Dense>,
    }
    let file = weights(&[
        ("layers.0.weight", &[2, 2]),
        ("layers.1.weight", &[2, 2]),
        ("layers.2.weight", &[1, 2]),
    ]);
    let stack = Stack::from_weights(&file).unwrap();
    let called = |stack: &Stack, x: Tensor| {
        stack.layers.iter().fold(x, |x, layer| layer.call(Dense::forward, x))
    };
    // The model is traced on another thread than the one that loaded it.
    let program = std::thread::spawn(move || trace(&stack, called, shape![d = 2; f32]))
        .join()
        .unwrap()
        .unwrap();

    let text = program.stablehlo().unwrap();
    assert_eq!(
        ["call @Dense_0", "call @Dense_1", "func.func private"]
            .map(|needle| text.matches(needle).count()),
        [2, 1, 2]
    );
    let run = program.compile(cpu()).unwrap().bind(&cpu().upload(&file).unwrap()).unwrap();
    // [1, 1] -> [1, 5] -> [5, 17] -> [17]
    assert_eq!(run.call(vector(&[1f32, 1.0])).unwrap().item::<f32>().unwrap(), 17.0);
}

#[test]
fn layers_that_differ_only_in_a_plain_field_are_not_merged() {
    #[derive(Module)]
    struct Shift {
        #[module(skip)]
        by: i32,
    }
    let forward = |shifts: &[Shift; 2], x: Tensor| {
        let outer = x * 10;
        shifts.iter().fold(x, |x, shift| shift.call(|shift, x| x + shift.by + outer, x))
    };
    let program = trace(&[Shift { by: 100 }, Shift { by: 2000 }], forward, shape![; i32]).unwrap();
    assert_eq!(program.compile(cpu()).unwrap().call(1).unwrap().item::<i32>().unwrap(), 2121);
}
