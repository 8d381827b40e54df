//! Reading a request, and writing its response.

use axum::{
    http::{HeaderMap, header},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use zmlc_runtime::{Array, Shape};

use super::{
    VERSION,
    program::{ServedProgram, Tensor},
    tensors::{self, Numbers},
};
use crate::{
    app::Received,
    failure::{Answer, Failure, json_response},
};

/// The bytes of JSON at the start of a body, which binary tensors follow.
const JSON_LENGTH: &str = "inference-header-content-length";

#[derive(Deserialize)]
struct Wire<'a> {
    id: Option<String>,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<Wanted>>,
    parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    shape: Vec<usize>,
    datatype: String,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Wanted {
    name: String,
    parameters: Option<Parameters>,
}

/// Any others are hints, which the protocol lets a server ignore.
#[derive(Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    binary_data_output: Option<bool>,
    classification: Option<usize>,
    shared_memory_region: Option<String>,
}

impl Parameters {
    fn checked(given: Option<Parameters>) -> Answer<Parameters> {
        match given.unwrap_or_default() {
            Parameters { classification: Some(1..), .. } => {
                Err(Failure::invalid("`classification` is not supported"))
            }
            Parameters { shared_memory_region: Some(_), .. } => {
                Err(Failure::invalid("shared memory is not supported"))
            }
            parameters => Ok(parameters),
        }
    }
}

pub(super) struct Request {
    /// In the program's order.
    pub inputs: Vec<Array>,
    pub reply: Reply,
}

/// What a request wants back.
pub(super) struct Reply {
    id: Option<String>,
    /// The index of each output, and whether it is to be binary.
    outputs: Vec<(usize, bool)>,
}

fn position(side: &[Tensor], kind: &str, name: &str) -> Answer<usize> {
    side.iter().position(|it| it.name == name).ok_or_else(|| {
        let known: Vec<String> = side.iter().map(|it| format!("`{}`", it.name)).collect();
        Failure::invalid(format!(
            "there is no {kind} `{name:.100}`; there are: {}",
            known.join(", ")
        ))
    })
}

impl Request {
    pub fn parse(program: &ServedProgram, headers: &HeaderMap, body: &Received) -> Answer<Request> {
        let stated = headers.get(JSON_LENGTH).map(|it| it.to_str().ok()?.parse().ok());
        let len = stated.unwrap_or(Some(body.bytes.len())).filter(|&len| len <= body.bytes.len());
        let len = len.ok_or_else(|| {
            Failure::invalid("`Inference-Header-Content-Length` must be a length within the body")
        })?;
        let wire: Wire<'_> = serde_json::from_slice(body.json(len)).map_err(|error| {
            Failure::invalid(format!("the body is no inference request: {error}"))
        })?;

        let (mut inputs, mut binary) = (vec![None; program.inputs.len()], &body.bytes[len..]);
        for input in wire.inputs {
            let (index, name) =
                (position(&program.inputs, "input", &input.name)?, input.name.clone());
            let array = input.read(&program.inputs[index], &mut binary);
            let array =
                array.map_err(|problem| Failure::invalid(format!("input `{name}`: {problem}")))?;
            if inputs[index].replace(array).is_some() {
                return Err(Failure::invalid(format!("input `{name}` is given twice")));
            }
        }
        if !binary.is_empty() {
            return Err(Failure::invalid(format!(
                "the body has {} bytes after its last input",
                binary.len()
            )));
        }
        let given = |(array, it): (Option<Array>, &Tensor)| {
            array.ok_or_else(|| Failure::invalid(format!("input `{}` is missing", it.name)))
        };
        let inputs = inputs.into_iter().zip(&program.inputs).map(given).collect::<Answer<_>>()?;

        let is_binary = Parameters::checked(wire.parameters)?.binary_data_output.unwrap_or(false);
        let mut outputs: Vec<(usize, bool)> = Vec::new();
        for Wanted { name, parameters } in wire.outputs.unwrap_or_default() {
            let index = position(&program.outputs, "output", &name)?;
            if outputs.iter().any(|known| known.0 == index) {
                return Err(Failure::invalid(format!("output `{name}` is asked for twice")));
            }
            outputs
                .push((index, Parameters::checked(parameters)?.binary_data.unwrap_or(is_binary)));
        }
        if outputs.is_empty() {
            outputs.extend((0..program.outputs.len()).map(|index| (index, is_binary)));
        }
        Ok(Request { inputs, reply: Reply { id: wire.id, outputs } })
    }
}

impl Input<'_> {
    /// Takes its bytes, if it has any, from the start of `binary`.
    fn read(self, expected: &Tensor, binary: &mut &[u8]) -> Result<Array, String> {
        if self.datatype != expected.datatype {
            return Err(format!("it must be {}, but is {}", expected.datatype, self.datatype));
        } else if self.shape.len() > Shape::MAX_RANK {
            return Err(format!("a shape may have {} axes", Shape::MAX_RANK));
        }
        let shape = Shape::new(expected.dtype, self.shape);
        shape.validate().map_err(|error| error.to_string())?;
        match (
            Parameters::checked(self.parameters).map_err(|it| it.message)?.binary_data_size,
            self.data,
        ) {
            (None, Some(data)) => tensors::from_json(shape, data.get()),
            (Some(size), None) => {
                let bytes = binary.split_off(..size).ok_or("the body ends before its bytes do")?;
                Array::from_bytes(shape, bytes.to_vec()).map_err(|error| error.to_string())
            }
            _ => Err("it must have either `data` or a `binary_data_size`".into()),
        }
    }
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'a str,
    shape: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Numbers<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
}

#[derive(Serialize)]
struct Response<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    outputs: Vec<Output<'a>>,
}

impl Reply {
    pub fn respond(self, model_name: &str, program: &ServedProgram, arrays: &[Array]) -> Answer {
        let output = |&(index, is_binary): &(usize, bool)| {
            let (Tensor { name, datatype, .. }, array) = (&program.outputs[index], &arrays[index]);
            let parameters = is_binary.then(|| json!({ "binary_data_size": array.bytes().len() }));
            Output {
                name,
                datatype,
                shape: array.shape().sizes().collect(),
                data: (!is_binary).then_some(Numbers(array)),
                parameters,
            }
        };
        let outputs = self.outputs.iter().map(output).collect();
        let response = Response { model_name, model_version: VERSION, id: self.id, outputs };
        if self.outputs.iter().all(|(_, is_binary)| !is_binary) {
            return json_response(&response);
        }
        let mut body = serde_json::to_vec(&response).map_err(Failure::internal)?;
        let len = [(JSON_LENGTH, body.len())];
        self.outputs
            .iter()
            .filter(|it| it.1)
            .for_each(|it| body.extend_from_slice(arrays[it.0].bytes()));
        Ok((len, [(header::CONTENT_TYPE, "application/octet-stream")], body).into_response())
    }
}
