//! Runs the PTX of zmlc's CUDA kernels on the CPU, as PTX's manual defines those instructions.
//!
//! It fails on an access outside a buffer or out of alignment, and on a branch that splits a warp. What nothing wrote
//! reads as NaN, and each warp runs alone until a barrier, so a missing one shows.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use zmlc::runtime::{
    custom::{AnyIn, AnyOut, CustomOp, OpError},
    shapes::{bf16, f16},
};

const LANES: usize = 32;
/// An address has its buffer's number above this many bits. Shared memory's is 0.
const OFFSET: u32 = 40;

type Lanes = [u64; LANES];

pub struct Simulator;

#[derive(Serialize, Deserialize)]
pub struct Launch {
    name: String,
    kernel_data: String,
    grid_x: u64,
    block_x: usize,
}

impl CustomOp for Simulator {
    const NAME: &'static str = "__gpu$xla.gpu.ptx";
    type Inputs<'a> = Vec<AnyIn<'a>>;
    type Outputs<'a> = Vec<AnyOut<'a>>;
    type Attributes = Launch;

    fn cpu(
        &self,
        inputs: Vec<AnyIn<'_>>,
        mut outputs: Vec<AnyOut<'_>>,
        launch: Launch,
    ) -> Result<(), OpError> {
        let mut memory = vec![Vec::new()];
        memory.extend(inputs.iter().map(|it| it.bytes().to_vec()));
        memory.extend(outputs.iter_mut().map(|it| vec![0xff; it.bytes_mut().len()]));
        if launch.name == "zmlc_attend" {
            // Its further outputs are its last inputs, in place.
            for at in 1..outputs.len() {
                memory[inputs.len() + 1 + at] =
                    memory[inputs.len() + 1 + at - outputs.len()].clone();
            }
        }
        let code = Code::parse(&launch.kernel_data);
        assert_eq!(code.parameters, memory.len() - 1);
        for block in 0..launch.grid_x {
            memory[0] = vec![0xff; code.shared];
            let registers = vec![[u64::MAX; LANES]; code.registers];
            let warp = |first| Warp { block, first, next: 0, registers: registers.clone() };
            let mut warps = Vec::from_iter((0..launch.block_x).step_by(LANES).map(warp));
            while warps[0].next < code.steps.len() {
                warps.iter_mut().for_each(|warp| warp.run(&code, &mut memory));
                assert!(warps.iter().all(|it| it.next == warps[0].next), "a warp missed a barrier");
            }
        }
        assert!(inputs.iter().zip(&memory[1..]).all(|(old, new)| old.bytes() == new));
        for (output, bytes) in outputs.iter_mut().zip(&memory[1 + inputs.len()..]) {
            output.bytes_mut().copy_from_slice(bytes);
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Operand {
    Register(usize),
    Constant(u64),
    Thread,
    Block,
}

struct Step<'a> {
    /// A predicate, and the value that it must have.
    guard: Option<(usize, u64)>,
    name: &'a str,
    /// Vectors are spelled out, and an address is a base and an offset.
    operands: Vec<Operand>,
}

#[derive(Default)]
struct Code<'a> {
    steps: Vec<Step<'a>>,
    labels: HashMap<u64, usize>,
    parameters: usize,
    registers: usize,
    shared: usize,
}

impl<'a> Code<'a> {
    fn parse(text: &'a str) -> Code<'a> {
        let mut code = Code::default();
        let number =
            |word: &str| word.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap();
        for line in text.lines() {
            let mut words =
                line.split([' ', ',', ';', '{', '}', '[', ']', '+']).filter(|it| !it.is_empty());
            let Some(mut name) = words.next() else { continue };
            match name {
                ".visible" => code.parameters = line.matches(".param").count(),
                ".shared" => code.shared = number(words.next_back().unwrap()) as usize,
                ".reg" => code.registers = number(words.next_back().unwrap()) as usize,
                _ if name.starts_with('.') => {}
                _ if name.ends_with(':') => {
                    code.labels.insert(number(name), code.steps.len());
                }
                _ => {
                    let guard = name.starts_with('@').then(|| {
                        let guard = std::mem::replace(&mut name, words.next().unwrap());
                        (number(guard) as usize, u64::from(!guard.contains('!')))
                    });
                    let operand = |word: &str| match word {
                        "%tid.x" => Operand::Thread,
                        "%ctaid.x" => Operand::Block,
                        "memory" => Operand::Constant(0),
                        _ if word.starts_with('%') => Operand::Register(number(word) as usize),
                        _ if word.starts_with("buffer") => {
                            Operand::Constant((number(word) + 1) << OFFSET)
                        }
                        _ if word.starts_with("label") => Operand::Constant(number(word)),
                        _ => Operand::Constant(match word.strip_prefix("0f") {
                            Some(bits) => u64::from_str_radix(bits, 16).unwrap(),
                            None => u64::from(word.parse::<i32>().unwrap() as u32),
                        }),
                    };
                    code.steps.push(Step { guard, name, operands: words.map(operand).collect() });
                }
            }
        }
        code
    }
}

struct Warp {
    block: u64,
    /// Its first thread.
    first: usize,
    next: usize,
    registers: Vec<Lanes>,
}

impl Warp {
    fn read(&self, operand: Operand) -> Lanes {
        match operand {
            Operand::Register(number) => self.registers[number],
            Operand::Constant(bits) => [bits; LANES],
            Operand::Thread => std::array::from_fn(|lane| (self.first + lane) as u64),
            Operand::Block => [self.block; LANES],
        }
    }

    fn write(&mut self, operand: Operand, value: impl FnMut(usize) -> u64) {
        let Operand::Register(number) = operand else { panic!("only a register can be written") };
        self.registers[number] = std::array::from_fn(value);
    }

    /// Until just past a barrier or the end.
    fn run(&mut self, code: &Code<'_>, memory: &mut [Vec<u8>]) {
        loop {
            let &Step { guard, name, ref operands } = &code.steps[self.next];
            self.next += 1;
            let given = Vec::from_iter(operands.iter().map(|&it| self.read(it)));
            let active = guard
                .map_or([true; LANES], |(at, wanted)| self.registers[at].map(|it| it == wanted));
            let size = if name.ends_with("16") { 2 } else { 4 };
            let place = |address: u64, words: usize| {
                let offset = address as usize % (1 << OFFSET);
                assert!(offset.is_multiple_of(size * words), "{name} is not aligned");
                assert_eq!(address >> OFFSET == 0, name.contains("shared"));
                ((address >> OFFSET) as usize, offset)
            };
            match name {
                "ret" | "bar.sync" => return,
                "bar.warp.sync" => {}
                "bra.uni" if active == [true; LANES] => self.next = code.labels[&given[0][0]],
                "bra.uni" => assert_eq!(active, [false; LANES], "a branch splits a warp"),
                "ld.param.u64" => self.write(operands[0], |_| given[1][0]),
                "mad.wide.u32" => {
                    self.write(operands[0], |it| given[1][it] * given[2][it] + given[3][it])
                }
                "shfl.sync.bfly.b32" => {
                    self.write(operands[0], |it| given[1][it ^ given[2][it] as usize])
                }
                "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" => {
                    (0..4).for_each(|at| {
                        self.write(operands[at], |lane| product(&given[4..], lane, at))
                    });
                }
                _ if name.starts_with("ld.") => {
                    let words = operands.len() - 2;
                    for (at, &operand) in operands[..words].iter().enumerate() {
                        self.write(operand, |lane| {
                            let (buffer, offset) =
                                place(given[words][lane] + given[words + 1][lane], words);
                            let mut bytes = [0; 8];
                            bytes[..size]
                                .copy_from_slice(&memory[buffer][offset + at * size..][..size]);
                            u64::from_le_bytes(bytes)
                        });
                    }
                }
                _ if name.starts_with("st.") => {
                    for lane in (0..LANES).filter(|&lane| active[lane]) {
                        let (buffer, offset) =
                            place(given[0][lane] + given[1][lane], given.len() - 2);
                        for (at, word) in given[2..].iter().enumerate() {
                            let bytes = &word[lane].to_le_bytes()[..size];
                            memory[buffer][offset + at * size..][..size].copy_from_slice(bytes);
                        }
                    }
                }
                _ => {
                    let (function, last) = (scalar(name), given.len() - 1);
                    let [a, b, c] = [1, 2, 3].map(|at| &given[at.min(last)]);
                    self.write(operands[0], |it| {
                        function(a[it] as u32, b[it] as u32, c[it] as u32).into()
                    });
                }
            }
        }
    }
}

fn half(word: u32, at: usize) -> f32 {
    f32::from_bits(word >> (16 * at) << 16)
}

/// A lane's sum `at`, given the registers of the two factors and of the terms.
fn product(given: &[Lanes], lane: usize, at: usize) -> u64 {
    let (row, column) = (lane / 4, lane % 4 * 2 + at % 2);
    let mut sum = f32::from_bits(given[6 + at][lane] as u32);
    for k in 0..16 {
        let left = given[at / 2 + k / 8 * 2][4 * row + k % 8 / 2];
        sum +=
            half(left as u32, k % 2) * half(given[4 + k / 8][4 * column + k % 8 / 2] as u32, k % 2);
    }
    sum.to_bits().into()
}

fn scalar(name: &str) -> fn(u32, u32, u32) -> u32 {
    fn f(bits: u32) -> f32 {
        f32::from_bits(bits)
    }
    fn pair(high: u16, low: u16) -> u32 {
        u32::from(high) << 16 | u32::from(low)
    }
    match name {
        "mov.u32" | "mov.b32" => |a, _, _| a,
        "add.s32" => |a, b, _| a.wrapping_add(b),
        "sub.s32" => |a, b, _| a.wrapping_sub(b),
        "mul.lo.s32" => |a, b, _| a.wrapping_mul(b),
        "div.u32" => |a, b, _| a / b,
        "rem.u32" => |a, b, _| a % b,
        "min.s32" => |a, b, _| (a as i32).min(b as i32) as u32,
        "max.s32" => |a, b, _| (a as i32).max(b as i32) as u32,
        "and.b32" | "and.pred" => |a, b, _| a & b,
        "or.b32" => |a, b, _| a | b,
        "xor.b32" => |a, b, _| a ^ b,
        "shl.b32" => |a, b, _| a << b,
        "shr.u32" => |a, b, _| a >> b,
        "prmt.b32" => |a, b, c| {
            let bytes = (u64::from(b) << 32 | u64::from(a)).to_le_bytes();
            u32::from_le_bytes([0, 4, 8, 12].map(|at| {
                let byte = bytes[(c >> at & 7) as usize];
                if c >> at & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            }))
        },
        "setp.lt.s32" => |a, b, _| ((a as i32) < b as i32).into(),
        "setp.lt.f32" => |a, b, _| (f(a) < f(b)).into(),
        "selp.b32" => |a, b, c| if c == 1 { a } else { b },
        "add.f32" => |a, b, _| (f(a) + f(b)).to_bits(),
        "sub.f32" => |a, b, _| (f(a) - f(b)).to_bits(),
        "mul.f32" => |a, b, _| (f(a) * f(b)).to_bits(),
        "div.full.f32" => |a, b, _| (f(a) / f(b)).to_bits(),
        "fma.rn.f32" => |a, b, c| f(a).mul_add(f(b), f(c)).to_bits(),
        "max.NaN.f32" => |a, b, _| if f(a) > f(b) || f(a).is_nan() { a } else { b },
        "min.NaN.f32" => |a, b, _| if f(a) < f(b) || f(a).is_nan() { a } else { b },
        "ex2.approx.ftz.f32" => |a, _, _| f(a).exp2().to_bits(),
        "rsqrt.approx.f32" => |a, _, _| f(a).sqrt().recip().to_bits(),
        "cvt.rn.f32.s32" => |a, _, _| (a as i32 as f32).to_bits(),
        "cvt.f32.f16" => |a, _, _| f16::from_bits(a as u16).to_f32().to_bits(),
        "cvt.rn.f16x2.f32" => {
            |a, b, _| pair(f16::from_f32(f(a)).to_bits(), f16::from_f32(f(b)).to_bits())
        }
        "cvt.rn.bf16x2.f32" => {
            |a, b, _| pair(bf16::from_f32(f(a)).to_bits(), bf16::from_f32(f(b)).to_bits())
        }
        "fma.rn.bf16x2" => |a, b, c| {
            let each = |at| bf16::from_f32(half(a, at).mul_add(half(b, at), half(c, at))).to_bits();
            pair(each(1), each(0))
        },
        _ => panic!("the simulator lacks {name}"),
    }
}
