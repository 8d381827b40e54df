//! Models from several files whose weights have the same names.

use zmlc::{
    Mesh, Params, Sharding,
    prelude::*,
    runtime::{shapes::Quantization, weights::Storage},
};

use crate::support::*;

#[derive(Module)]
struct Scale {
    #[axes(d)]
    w: Tensor,
    #[axes(d)]
    b: Tensor,
}

fn file(w: f32, b: f32) -> Weights {
    Weights::from_arrays([("w", vector(&[w; 2])), ("b", vector(&[b; 2]))])
}

fn program(files: &[&Weights], forward: fn(&Vec<Scale>, Tensor) -> Tensor) -> Program {
    let models = Vec::from_iter(files.iter().map(|it| Scale::from_weights(it).unwrap()));
    trace(&models, forward, shape![d = 2; f32]).unwrap()
}

fn merged(files: &[&Weights]) -> Params {
    let mut all = Params::default();
    files.iter().for_each(|&file| all.merge(&cpu().upload(file).unwrap()));
    all
}

fn build(programs: &[&Program], files: &[&Weights]) -> zmlc::Result<Artifact> {
    let mut builder = Artifact::builder();
    for (name, program) in ["first", "second"].into_iter().zip(programs) {
        builder.entry(name, program);
    }
    files.iter().fold(builder.target("portable")?, |builder, file| builder.weights(file)).build()
}

fn at_one(run: &Executable) -> f32 {
    run.call(vector(&[1f32; 2])).unwrap().to_vec::<f32>().unwrap()[0]
}

#[test]
fn each_model_takes_the_weights_of_its_own_file() {
    let (a, b) = (file(2.0, 0.5), file(100.0, 0.25));
    let both = program(&[&a, &b], |it, x| x * it[0].w + x * it[1].w * 3);
    // No name is used twice here, but each is in both files.
    let mixed = program(&[&a, &b], |it, x| x * it[0].w + it[1].b);
    assert_eq!(Vec::from_iter(both.signature().weights().map(|it| &*it.name)), ["w#1", "w#2"]);
    assert_eq!(both.unused_weights(&a), ["b"]);
    for (program, expected) in [(both, 302.0), (mixed, 2.25)] {
        let run = program.compile(cpu()).unwrap();
        for files in [[&a, &b], [&b, &a]] {
            assert_eq!(at_one(&run.bind(&merged(&files)).unwrap()), expected);
            let loaded = build(&[&program], &files).unwrap().load(cpu());
            assert_eq!(at_one(&loaded.entry("first").unwrap()), expected);
            assert_error(run.bind(&merged(&files[..1])), "loaded from several files");
            assert_error(build(&[&program], &files[..1]), "loaded from several files");
        }

        let two = Platform::new(&options().cpu_devices(2)).unwrap();
        let sharding = Sharding::new(Mesh::new([("x", 2)]).unwrap()).split_in("w", "d", "x");
        let run = program.sharded(&sharding).unwrap().compile(&two).unwrap();
        let mut params = run.upload_weights(&a).unwrap();
        params.merge(&run.upload_weights(&b).unwrap());
        assert_eq!(at_one(&run.bind(&params).unwrap()), expected);
    }
}

#[test]
fn entries_may_come_from_different_files_and_one_file_may_stand_for_another() {
    let (a, b) = (file(2.0, 0.0), file(100.0, 0.0));
    let [first, second] = [&a, &b].map(|file| program(&[file], |it, x| x * it[0].w));
    let loaded = build(&[&first, &second], &[&a, &b]).unwrap().load(cpu());
    assert_eq!(["first", "second"].map(|it| at_one(&loaded.entry(it).unwrap())), [2.0, 100.0]);
    assert_error(build(&[&first, &second], &[&a]), "loaded from several files");

    assert_eq!(at_one(&first.compile(cpu()).unwrap().bind(&merged(&[&a, &b])).unwrap()), 100.0);
    let loaded = build(&[&first], &[&b]).unwrap().load(cpu());
    assert_eq!(at_one(&loaded.entry("first").unwrap()), 100.0);
}

#[test]
fn a_file_that_is_opened_twice_is_one_file_and_quantized_matrices_stay_apart() {
    let sandbox = Sandbox::new();
    for (name, value) in [("a", 1), ("b", 4)] {
        let matrix = Array::from_scalars(shape![16, 32; f32], [value; 512]).unwrap();
        Weights::from_arrays([("weight", matrix)]).save(sandbox.path(name)).unwrap();
    }
    for storage in [Storage::Dense(DType::F32), Storage::Blocks(Quantization::Q8_0)] {
        let open = |name| {
            Weights::open(sandbox.path(name)).unwrap().stored_as(|_, _, _| Some(storage)).unwrap()
        };
        let layers = ["a", "b", "a"].map(|name| nn::Linear::from_weights(&open(name)).unwrap());
        let forward =
            |[a, b, c]: &[nn::Linear; 3], x| a.forward(x) + b.forward(x) * 10 + c.forward(x) * 100;
        let program = trace(&layers, forward, shape![8, 32; f32]).unwrap();
        assert_eq!(program.signature().weights().count(), 2);
        let run = program.compile(cpu()).unwrap().bind(&merged(&[&open("b"), &open("a")])).unwrap();
        let y = run.call(Array::from_scalars(shape![8, 32; f32], [1; 256]).unwrap()).unwrap();
        assert_close(&y.to_vec().unwrap(), &[32.0 * 141.0; 128], 1.0);
    }
}
