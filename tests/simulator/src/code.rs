//! Reading the few forms of line that zmlc writes.

use std::collections::HashMap;

use crate::{
    Fault,
    memory::OFFSET,
    scalar::{self, Function},
    tensor::Factors,
};

#[derive(Clone, Copy)]
pub enum Operand {
    Register(usize),
    Constant(u64),
    Thread,
    Block,
}

#[derive(Clone, Copy)]
pub enum Instruction {
    /// Also the kernel's end.
    Barrier,
    WarpBarrier,
    Branch,
    Parameter,
    WideSum,
    Shuffle,
    Multiply(Factors),
    /// With the bytes of each register.
    Load(usize),
    Store(usize),
    Matrices {
        transposed: bool,
    },
    Copy,
    AwaitCopies,
    Scalar(Function),
}

pub struct Step<'a> {
    pub line: &'a str,
    /// A predicate, and the value that it must have.
    pub guard: Option<(usize, u64)>,
    pub instruction: Instruction,
    pub is_shared: bool,
    /// Vectors are spelled out, and an address is a base and an offset.
    pub operands: Vec<Operand>,
}

#[derive(Default)]
pub struct Code<'a> {
    pub steps: Vec<Step<'a>>,
    pub labels: HashMap<u64, usize>,
    pub parameters: usize,
    pub registers: usize,
    pub shared: usize,
}

impl<'a> Code<'a> {
    pub fn parse(text: &'a str) -> Result<Code<'a>, Fault> {
        let mut code = Code::default();
        for line in text.lines() {
            code.add(line).ok_or_else(|| format!("the simulator cannot run `{line}`"))?;
        }
        Ok(code)
    }

    fn add(&mut self, line: &'a str) -> Option<()> {
        let mut words =
            line.split([' ', ',', ';', '{', '}', '[', ']', '+']).filter(|it| !it.is_empty());
        let Some(mut name) = words.next() else { return Some(()) };
        match name {
            ".visible" => self.parameters = line.matches(".param").count(),
            ".shared" => self.shared = number(words.next_back()?)? as usize,
            ".reg" => self.registers = number(words.next_back()?)? as usize,
            _ if name.starts_with('.') => {}
            _ if name.ends_with(':') => _ = self.labels.insert(number(name)?, self.steps.len()),
            _ => {
                let mut guard = None;
                if name.starts_with('@') {
                    guard = Some((number(name)? as usize, u64::from(!name.contains('!'))));
                    name = words.next()?;
                }
                let (instruction, is_shared) = (instruction(name)?, name.contains("shared"));
                let operands = words.map(operand).collect::<Option<_>>()?;
                self.steps.push(Step { line, guard, instruction, is_shared, operands });
            }
        }
        Some(())
    }
}

fn number(word: &str) -> Option<u64> {
    word.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()
}

fn operand(word: &str) -> Option<Operand> {
    Some(match word {
        "%tid.x" => Operand::Thread,
        "%ctaid.x" => Operand::Block,
        "memory" => Operand::Constant(0),
        _ if word.starts_with('%') => Operand::Register(number(word)? as usize),
        _ if word.starts_with("buffer") => Operand::Constant((number(word)? + 1) << OFFSET),
        _ if word.starts_with("label") => Operand::Constant(number(word)?),
        _ => Operand::Constant(match word.strip_prefix("0f") {
            Some(bits) => u64::from_str_radix(bits, 16).ok()?,
            None => u64::from(word.parse::<i32>().ok()? as u32),
        }),
    })
}

fn instruction(name: &str) -> Option<Instruction> {
    let size = || Some(number(name.rsplit('.').next()?)? as usize / 8);
    Some(match name {
        "ret" | "bar.sync" => Instruction::Barrier,
        "bar.warp.sync" => Instruction::WarpBarrier,
        "bra.uni" => Instruction::Branch,
        "ld.param.u64" => Instruction::Parameter,
        "mad.wide.u32" => Instruction::WideSum,
        "shfl.sync.bfly.b32" => Instruction::Shuffle,
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" => {
            Instruction::Multiply(Factors::BF16)
        }
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" => Instruction::Multiply(Factors::F16),
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32" => {
            Instruction::Multiply(Factors::TF32)
        }
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16" => Instruction::Matrices { transposed: false },
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16" => {
            Instruction::Matrices { transposed: true }
        }
        "cp.async.cg.shared.global" => Instruction::Copy,
        "cp.async.wait_all" => Instruction::AwaitCopies,
        _ if name.starts_with("ld.") => Instruction::Load(size()?),
        _ if name.starts_with("st.") => Instruction::Store(size()?),
        _ => Instruction::Scalar(scalar::function(name)?),
    })
}
