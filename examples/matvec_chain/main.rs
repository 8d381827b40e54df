//! The cost of one small node: a 64-vector goes through 1,000 pairs of distinct Q4_0 matrices.
//!
//! Usage: matvec_chain [THREADS] [ROUNDS]

mod chain;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use chain::Chain;
use fastrand::Rng;
use zmlc::{
    prelude::*,
    runtime::{PlatformKind, PlatformOptions, shapes::Quantization::Q4_0, weights::Storage},
};
use zmlc_kernels::{Affine, Branch, Cpu, Encoding, Isa, Matrix};

const PAIRS: usize = 1000;
const NARROW: usize = 64;
const WIDE: usize = 128;
const USAGE: &str = "usage: matvec_chain [THREADS] [ROUNDS], both numbers above 0";

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|x| x * x).sum::<f32>().sqrt()
}

/// The product by the scalar kernel, on one thread.
fn scalar(matrix: &Array, x: &[f32]) -> Result<Vec<f32>> {
    let rows = matrix.shape().dim(0)?;
    let interleaved = Q4_0.interleave(matrix.shape(), Q4_0.encode(matrix)?.bytes())?;
    let matrix = Matrix::new(Encoding::Q4, [rows, x.len()], interleaved.bytes())?;
    let mut y = vec![0.0; rows];
    let branch = Branch::new(Affine { matrix, bias: None }, &mut y);
    Cpu::new(Isa::Portable, 1).project(x, None, &mut [branch])?;
    Ok(y)
}

/// Random matrices, in the order of their nodes, each scaled to keep the vector as long as `input`.
fn random_matrices(rng: &mut Rng, input: &[f32]) -> Result<Vec<Array>> {
    let (mut matrices, mut x) = (Vec::new(), input.to_vec());
    for rows in [WIDE, NARROW].repeat(PAIRS) {
        let mut values: Vec<f32> = (0..rows * x.len()).map(|_| rng.f32() - 0.5).collect();
        let shape = shape![rows, x.len(); f32];
        let scale = length(input) / length(&scalar(&Array::new(shape.clone(), &values)?, &x)?);
        values.iter_mut().for_each(|value| *value *= scale);
        let matrix = Array::new(shape, &values)?;
        x = scalar(&matrix, &x)?;
        matrices.push(matrix);
    }
    Ok(matrices)
}

fn main() -> Result<()> {
    let count = |text: String| text.parse().ok().filter(|&count: &usize| count > 0).context(USAGE);
    let counts: Vec<usize> = std::env::args().skip(1).map(count).collect::<Result<_>>()?;
    ensure!(counts.len() <= 2, USAGE);
    let options = PlatformOptions::default().kind(PlatformKind::Cpu);
    let platform = Platform::new(&counts.iter().take(1).fold(options, |it, &n| it.threads(n)))?;
    let rounds = counts.get(1).copied().unwrap_or(1000);

    let rng = &mut Rng::with_seed(0);
    let input: Vec<f32> = (0..NARROW).map(|_| rng.f32() - 0.5).collect();
    let matrices = random_matrices(rng, &input)?;
    let stack = |first: usize, [rows, columns]: [usize; 2]| {
        let layers = matrices[first..].iter().step_by(2).map(|matrix| &matrix.bytes()[..]);
        Array::from_bytes(shape![PAIRS, rows, columns; f32], layers.collect::<Vec<_>>().concat())
    };
    let stacks = [("up", stack(0, [WIDE, NARROW])?), ("down", stack(1, [NARROW, WIDE])?)];
    let weights = Weights::from_arrays(stacks).stored_as(|_, _, _| Some(Storage::Blocks(Q4_0)))?;
    let (model, params) = (Chain::from_weights(&weights)?, platform.upload(&weights)?);
    let shape = shape![d = NARROW; f32];
    let x = platform.upload(&Array::new(shape.clone(), &input)?)?;

    let every = trace(&model, Chain::nodes, shape.clone())?.compile(&platform)?.bind(&params)?;
    let (mut nodes, mut before) = (every.call(&x)?, input);
    for (index, matrix) in matrices.iter().enumerate() {
        let got: Vec<f32> = nodes.take(&format!("result{index}"))?.to_vec()?;
        let wanted = scalar(matrix, &before)?;
        let errors: Vec<f32> = got.iter().zip(&wanted).map(|(got, wanted)| got - wanted).collect();
        ensure!(
            length(&errors) <= 1e-5 * length(&wanted),
            "node {index} differs from the scalar kernel"
        );
        before = got;
    }

    let chain = trace(&model, Chain::forward, shape)?.compile(&platform)?.bind(&params)?;
    let result: Vec<f32> = chain.call(&x)?.to_vec()?;
    ensure!(length(&result).is_normal(), "the result's length is {}", length(&result));
    ensure!(result == before, "the timed chain differs from the checked one");
    let run = |rounds| (0..rounds).try_for_each(|_| chain.call(&x).map(drop));
    run(rounds.div_ceil(10))?;
    let start = Instant::now();
    run(rounds)?;
    let seconds = start.elapsed().as_secs_f64() / rounds as f64;

    println!("threads: {}", platform.threads());
    println!("nodes: {}", matrices.len());
    println!("rounds: {rounds}");
    println!("µs per iteration: {:.1}", seconds * 1e6);
    println!("ns per node: {:.1}", seconds * 1e9 / matrices.len() as f64);
    Ok(())
}
