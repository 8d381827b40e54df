//! The exact StableHLO, error messages and compile errors. Review changes with `cargo insta review`.

use std::{path::PathBuf, process::Command};

use zmlc::{
    custom::Print,
    ops::{Convolution, Window},
    prelude::*,
};

use crate::support::*;

#[test]
fn stablehlo_of_shared_layers() {
    let layer =
        |i: usize| nn::Linear::new(Tensor::weight(format!("{i}.weight"), shape![4, 4; bf16]), None);
    let forward = |layers: &[nn::Linear; 2], x: Tensor| {
        layers.iter().fold(x, |x, layer| layer.call(|layer, x| layer.forward(x).relu(), x))
    };
    insta::assert_snapshot!(
        trace(&[layer(0), layer(1)], forward, shape![b = 2, d = 4; f32])
            .unwrap()
            .stablehlo()
            .unwrap()
    );
}

#[test]
fn stablehlo_of_a_loop_with_a_custom_call_and_a_donation() {
    let forward =
        |(x, limit): (Tensor, Tensor)| while_loop(x, |x| x.sum(0).lt(limit), |x| x.print("x") * 2);
    insta::assert_snapshot!(
        trace_fn(forward, (donated(shape![n = 3; u8]), shape![; u8])).unwrap().stablehlo().unwrap()
    );
}

#[test]
fn stablehlo_of_conv_pool_and_take() {
    let forward = |(x, kernel, at): (Tensor, Tensor, Tensor)| {
        x.conv(kernel, &Convolution::new().stride(2).pad(1))
            .max_pool("w", Window::new(2))
            .take("c", at)
    };
    insta::assert_snapshot!(
        trace_fn(forward, (shape![c = 2, w = 8; f32], shape![3, 2, 3; f32], shape![; i32]))
            .unwrap()
            .stablehlo()
            .unwrap()
    );
}

#[test]
fn error_messages() {
    type Mistake = fn(Tensor, Tensor) -> Tensor;
    let mistakes: &[Mistake] = &[
        |x, ids| x + ids,
        |x, _| x + x.rename("d", "e").sum("s"),
        |x, _| x.sum("t"),
        |x, _| x.sum(("s", 0)),
        |x, _| x.rename("s", "d"),
        |x, _| x.reshape([5, 2]),
        |x, _| x.split_axis("d", [("h", Some(4)), ("hd", None)]),
        |x, _| x.squeeze("s"),
        |x, _| x.slice("d", 2..9),
        |x, _| x.at("s", -3),
        |x, _| x.chunk::<4>("d")[0],
        |x, _| Tensor::concat([x, x.slice("d", ..2)], "s"),
        |x, _| x.pad("s", -2, -1, 0),
        |x, _| x.take("s", x),
        |x, ids| x.put("s", ids.rename("s", "n"), x.slice("d", ..2).unnamed()),
        |x, _| x.top_k("s", 3).0,
        |x, _| x.slice("d", ..0).argmax("d"),
        |_, ids| ids.softmax(0),
        |_, ids| ids + 3_000_000_000u32,
        |x, _| x.select(x, 0),
        |x, _| x.gt(0).select(1, 0),
        |x, _| x.bitcast(DType::F64),
        |x, _| x.matmul(x),
        |x, _| einsum("ij,jk->ik", [x, x]),
        |x, _| einsum("ijk", [x]),
        |x, _| x.cholesky(..),
        |x, _| x.irfft("d", 6),
        |x, _| x.max_pool("s", Window::new(3)),
        |x, _| x.conv(x.unsqueeze(-1), &Convolution::new().axes("s", "d")),
        |x, _| Tensor::reduce(x, Tensor::new(0f32), "d", |a, b| a + b + x.sum(..)),
        |x, _| Tensor::sort_by(x, "d", |a, b| a - b),
        |x, _| while_loop(x, |x| x.gt(0), |x| x),
        |x, ids| while_loop(x, |_| ids.sum(0).gt(0), |x| x.sum("s")),
        |x, ids| cond(ids.sum(0).gt(0), || x, || ids),
        |x, ids| cond(ids.sum(0).gt(0), || x.exp(), || x.mean("nothing")),
        |x, ids| scan(x, &(x, ids.repeat(0, 2)), "s", |x, _| (x, ())).0,
        |x, _| nn::Linear::new(Tensor::weight("fc.weight", shape![3, 5; f32]), None).forward(x),
        |x, _| nn::Rope::new(1e4).partial(3).apply(x, Tensor::arange(2, DType::I32)),
        |x, _| {
            nn::Attention::new().forward(
                x.expand(0, ("h", 3)),
                x.expand(0, ("h", 2)),
                x.expand(0, ("h", 2)),
            )
        },
        |x, ids| Print::apply((x, ids), x.shape(), &String::new()),
    ];
    let mut lines = Vec::new();
    let describe = |mistake: &Mistake| match trace_fn(
        |(x, ids)| mistake(x, ids),
        (shape![s = 2, d = 6; f32], shape![s = 2; i32]),
    ) {
        Err(zmlc::Error::Trace(error)) => {
            lines.push((error.location().file(), error.location().line()));
            error.to_string().replace(&error.location().to_string(), "HERE")
        }
        other => panic!("mistake {} gave {other:?}", lines.len()),
    };
    let messages: Vec<String> = mistakes.iter().map(describe).collect();
    assert!(
        lines.is_sorted_by(|a, b| a < b) && lines.iter().all(|(file, _)| *file == file!()),
        "each error must point at its own line: {lines:?}"
    );
    insta::assert_snapshot!(messages.join("\n\n"));
}

#[test]
fn misuse_does_not_compile() {
    // Against the library that the tests use. A project of its own would build every dependency again.
    let built = Command::new(env!("CARGO"))
        .args("build --workspace --examples --message-format json".split(' '))
        .succeeds();
    let mut units = built.out.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
    let unit = units.find(|it| it["target"]["name"] == "zmlc" && it["executable"].is_null());
    let library = PathBuf::from(unit.unwrap()["filenames"][0].as_str().unwrap());
    let sandbox = Sandbox::new();
    for name in
        ["derive_attributes", "derive_plain_field", "missing_config", "reuse_donated_buffer"]
    {
        let printed = Command::new("rustc")
            .args(["--edition=2024", "--emit=metadata", "--allow=unused"])
            .arg(format!("--extern=zmlc={}", library.display()))
            .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
            .arg(format!("--out-dir={}", sandbox.path("").display()))
            .arg(format!("tests/compile_fail/{name}.rs"))
            .fails(&[]);
        let kept = ["error", "--> tests/", "= note:"];
        let lines = printed.err.lines().map(str::trim);
        let lines = lines.filter(|line| kept.iter().any(|start| line.starts_with(start)));
        insta::assert_snapshot!(name, Vec::from_iter(lines).join("\n"));
    }
}
