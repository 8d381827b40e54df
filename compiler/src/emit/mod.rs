//! Emits a [`Graph`] as an MLIR module through melior's builders.
//!
//! This MLIR has no StableHLO dialect, so the operations are unregistered and print in generic form.

mod attribute;
mod sharded;
mod syntax;

use std::{
    cell::Cell,
    collections::{HashMap, hash_map::Entry},
    path::{Component, Path},
};

use melior::{
    Context,
    dialect::{DialectHandle, func},
    ir::{
        self, BlockLike, Identifier, Location, RegionLike, Type, Value,
        attribute::{
            ArrayAttribute, BoolAttribute, DenseElementsAttribute, DenseI64ArrayAttribute,
            DictionaryAttribute, FlatSymbolRefAttribute, FloatAttribute, IntegerAttribute,
            StringAttribute, TypeAttribute,
        },
        operation::{OperationBuilder, OperationLike, OperationMutLike, OperationPrintingFlags},
        r#type::{FunctionType, IntegerType, RankedTensorType},
    },
};
use zmlc_runtime::{Array, Bytes, DType, Mesh, Shape, Signature, shape};

use self::{attribute::Attribute, syntax::spell};
use crate::{
    Error, Result,
    ir::{Block, Function, Graph, Node, Op, Place, ValueId},
};

/// One module, printed twice.
#[derive(Debug)]
pub(crate) struct Lowered {
    /// Wholly in generic form, with source locations. This is what is compiled and stored.
    pub located: Bytes,
    /// Without locations, for people and for cache keys.
    pub plain: Bytes,
}

pub(crate) fn lower(graph: &Graph, signature: &Signature) -> Result<Lowered> {
    let located =
        OperationPrintingFlags::new().print_generic_operation_form().enable_debug_info(true, false);
    let [located, plain] = print(graph, signature, [located, OperationPrintingFlags::new()])?;
    Ok(Lowered { located: located.into(), plain: plain.into() })
}

/// What [`Lowered::plain`] holds.
pub(crate) fn plain_text(graph: &Graph, signature: &Signature) -> Result<String> {
    print(graph, signature, [OperationPrintingFlags::new()]).map(|[text]| text)
}

fn print<const N: usize>(
    graph: &Graph,
    signature: &Signature,
    ways: [OperationPrintingFlags; N],
) -> Result<[String; N]> {
    let context = Context::new_with_threading(false);
    context.set_allow_unregistered_dialects(true);
    DialectHandle::func().load_dialect(&context);
    let elements = DType::ALL
        .iter()
        .filter_map(|&dtype| Some((dtype, Type::parse(&context, &element_name(dtype))?)))
        .collect();
    let mesh = signature.mesh().filter(|mesh| mesh.device_count() > 1);
    let lowering = Lowering { context: &context, graph, elements, writes: Cell::new(0) };

    let module = ir::Module::new(lowering.location(graph.location));
    if let Some(mesh) = mesh {
        module.body().append_operation(lowering.mesh(mesh)?);
    }
    module.body().append_operation(lowering.main(signature, mesh)?);
    for function in &graph.functions {
        let private = lowering.named("sym_visibility", StringAttribute::new(&context, "private"));
        module.body().append_operation(lowering.function(
            &function.name,
            &function.body,
            &[private],
        )?);
    }
    let mut texts = [const { String::new() }; N];
    for (text, flags) in texts.iter_mut().zip(ways) {
        *text = module.as_operation().to_string_with_flags(flags).map_err(mlir_error)?;
    }
    Ok(texts)
}

fn mlir_error(error: melior::Error) -> Error {
    Error::Mlir(error.to_string())
}

fn element_name(dtype: DType) -> String {
    match dtype {
        DType::Bool => "i1".into(),
        DType::F8E4M3FN => "f8E4M3FN".into(),
        DType::F8E5M2 => "f8E5M2".into(),
        _ if dtype.is_complex() => format!("complex<{}>", dtype.real()),
        _ if dtype.is_unsigned_integer() => format!("ui{}", dtype.bits()),
        _ => dtype.name().into(),
    }
}

/// A source path that does not depend on where the project was built. Cargo gives crates outside
/// the workspace absolute paths; of those, the part from the crate's source folder on is kept.
pub(crate) fn stable_path(file: &str) -> &str {
    let path = Path::new(file);
    if !matches!(path.components().next(), Some(Component::RootDir | Component::ParentDir)) {
        return file;
    }
    let folders = ["/src/", "/examples/", "/tests/", "/benches/"];
    let start = folders.iter().filter_map(|folder| file.rfind(folder)).max().or(file.rfind('/'));
    &file[start.map_or(0, |at| at + 1)..]
}

struct Lowering<'c> {
    context: &'c Context,
    graph: &'c Graph,
    elements: Vec<(DType, Type<'c>)>,
    /// How many kernel calls that write in place have been emitted.
    writes: Cell<usize>,
}

type Entries = Vec<(String, Attribute)>;
type Named<'c> = (Identifier<'c>, ir::Attribute<'c>);

impl<'c> Lowering<'c> {
    fn main(&self, signature: &Signature, mesh: Option<&Mesh>) -> Result<ir::Operation<'c>> {
        let Graph { main, aliases, .. } = self.graph;
        let alias = |index: usize| {
            let output = aliases.get(index).copied().flatten();
            Vec::from_iter(
                output.map(|it| ("tf.aliasing_output".to_owned(), Attribute::I32(it as i32))),
            )
        };
        // A plan may change how many weights it takes.
        let arguments = Vec::from_iter((0..main.arguments.len() + main.captures.len()).map(alias));
        match mesh {
            Some(mesh) => self.sharded_main(signature, mesh, arguments),
            None => self.function("main", main, &self.annotations([arguments, Vec::new()])?),
        }
    }

    /// The attributes of a function, given those of each argument and of each result.
    fn annotations(&self, lists: [Vec<Entries>; 2]) -> Result<Vec<Named<'c>>> {
        let used = ["arg_attrs", "res_attrs"]
            .into_iter()
            .zip(lists)
            .filter(|(_, list)| list.iter().any(|it| !it.is_empty()));
        let named = used.map(|(name, list)| {
            let list = Attribute::List(list.into_iter().map(Attribute::Dictionary).collect());
            Ok(self.named(name, self.attribute(&list)?))
        });
        named.collect()
    }

    fn function(
        &self,
        name: &str,
        body: &Block,
        attributes: &[Named<'c>],
    ) -> Result<ir::Operation<'c>> {
        let parameters = [&body.arguments[..], &body.captures].concat();
        let signature = FunctionType::new(
            self.context,
            &self.types(body, &parameters)?,
            &self.types(body, &body.results)?,
        );
        let location =
            self.location(body.nodes.first().map_or(self.graph.location, |node| node.location));
        let region = self.region(body, &parameters, &[], "func.return", location)?;
        let (name, signature) =
            (StringAttribute::new(self.context, name), TypeAttribute::new(signature.into()));
        Ok(func::func(self.context, name, signature, region, attributes, location))
    }

    /// `parameters` become the block's arguments, and `outer` the values of its captures.
    fn region(
        &self,
        body: &Block,
        parameters: &[ValueId],
        outer: &[Value<'c, '_>],
        terminator: &str,
        location: Location<'c>,
    ) -> Result<ir::Region<'c>> {
        let arguments: Vec<_> =
            self.types(body, parameters)?.into_iter().map(|ty| (ty, location)).collect();
        let block = ir::Block::new(&arguments);
        let mut values: Vec<Option<Value<'c, '_>>> = vec![None; body.types.len()];
        for (index, &id) in parameters.iter().enumerate() {
            values[id] = Some(block.argument(index).map_err(mlir_error)?.into());
        }
        for (&id, &value) in body.captures.iter().zip(outer) {
            values[id] = Some(value);
        }
        // Equal kernel calls share the constant that describes them.
        let mut descriptions = HashMap::new();
        for node in &body.nodes {
            let description = match &node.op {
                // Its decomposition has been emitted already.
                Op::Composite(_) => {
                    values[node.results[0]] = node.operands.last().and_then(|&id| values[id]);
                    continue;
                }
                Op::Kernel(call) => Some(match descriptions.entry(call.description.encode()) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => {
                        let constant = self.description(&block, place.key(), node)?;
                        place.insert(constant)
                    }
                }),
                _ => None,
            };
            let operation = self.node(body, node, &values, description.as_deref())?;
            let operation = block.append_operation(operation);
            for (index, &id) in node.results.iter().enumerate() {
                values[id] = Some(operation.result(index).map_err(mlir_error)?.into());
            }
        }
        let terminator = OperationBuilder::new(terminator, location)
            .add_operands(&look_up(&values, &body.results)?);
        block.append_operation(terminator.build().map_err(mlir_error)?);
        let region = ir::Region::new();
        region.append_block(block);
        Ok(region)
    }

    /// Appends the constant that holds these bytes, for `node` to take.
    fn description<'a>(
        &self,
        block: &'a ir::Block<'c>,
        bytes: &[u8],
        node: &Node,
    ) -> Result<(Value<'c, 'a>, Shape)> {
        let shape = shape![bytes.len(); u8];
        let (name, attributes) =
            spell(&Op::Constant(Array::new(shape.clone(), bytes)?), &[], &[&shape])?;
        let constant =
            self.builder(name, &attributes, node)?.add_results(&[self.tensor_type(&shape)?]);
        let constant = block.append_operation(constant.build().map_err(mlir_error)?);
        Ok((constant.result(0).map_err(mlir_error)?.into(), shape))
    }

    /// `description` is that of a kernel call.
    fn node<'a>(
        &self,
        body: &Block,
        node: &Node,
        values: &[Option<Value<'c, 'a>>],
        description: Option<&(Value<'c, 'a>, Shape)>,
    ) -> Result<ir::Operation<'c>> {
        let (mut operands, results) =
            (look_up(values, &node.operands)?, self.types(body, &node.results)?);
        let location = self.location(node.location);
        if let Op::Call { function } = node.op {
            let Function { name, apart, .. } = &self.graph.functions[function];
            let callee = FlatSymbolRefAttribute::new(self.context, name);
            let mut call = func::call(self.context, callee, &operands, &results, location);
            if *apart {
                let (name, value) = syntax::not_inlined();
                call.set_attribute(name, self.attribute(&value)?);
            }
            return Ok(call);
        }
        let mut shapes = body.shapes(&node.operands);
        if let Some((value, shape)) = description {
            operands.insert(0, *value);
            shapes.insert(0, shape);
        }
        let (name, mut attributes) = spell(&node.op, &shapes, &body.shapes(&node.results))?;
        // `passes::isolate` counts on the results of such calls being distinct.
        if matches!(&node.op, Op::Kernel(call) if !call.in_place.is_empty()) {
            attributes.push(syntax::serial(self.writes.replace(self.writes.get() + 1)));
        }
        let regions = node.regions.iter().map(|region| {
            let (block, outer) = (&region.block, look_up(values, &region.captured)?);
            self.region(block, &block.arguments, &outer, "stablehlo.return", location)
        });
        self.builder(name, &attributes, node)?
            .add_operands(&operands)
            .add_results(&results)
            .add_regions_vec(regions.collect::<Result<_>>()?)
            .build()
            .map_err(mlir_error)
    }

    fn builder(
        &self,
        name: &str,
        attributes: &syntax::Attributes,
        node: &Node,
    ) -> Result<OperationBuilder<'c>> {
        let attributes =
            attributes.iter().map(|(name, value)| Ok(self.named(name, self.attribute(value)?)));
        Ok(OperationBuilder::new(name, self.location(node.location))
            .add_attributes(&attributes.collect::<Result<Vec<_>>>()?))
    }

    fn named(&self, name: &str, value: impl Into<ir::Attribute<'c>>) -> Named<'c> {
        (Identifier::new(self.context, name), value.into())
    }

    fn attribute(&self, attribute: &Attribute) -> Result<ir::Attribute<'c>> {
        let context = self.context;
        let integer = |bits, value| {
            IntegerAttribute::new(IntegerType::new(context, bits).into(), value).into()
        };
        Ok(match attribute {
            Attribute::Bool(value) => BoolAttribute::new(context, *value).into(),
            Attribute::I32(value) => integer(32, i64::from(*value)),
            Attribute::I64(value) => integer(64, *value),
            Attribute::U64(value) => IntegerAttribute::new(
                IntegerType::unsigned(context, 64).into(),
                value.cast_signed(),
            )
            .into(),
            Attribute::F64(bits) => {
                FloatAttribute::new(context, Type::float64(context), f64::from_bits(*bits)).into()
            }
            Attribute::Text(text) => StringAttribute::new(context, text).into(),
            Attribute::Dictionary(entries) => {
                let entries = entries
                    .iter()
                    .map(|(name, value)| Ok(self.named(name, self.attribute(value)?)));
                DictionaryAttribute::new(context, &entries.collect::<Result<Vec<_>>>()?).into()
            }
            Attribute::I64s(values) => DenseI64ArrayAttribute::new(context, values).into(),
            Attribute::Dense(array) => {
                DenseElementsAttribute::raw_buffer(self.tensor_type(array.shape())?, array.bytes())
                    .into()
            }
            Attribute::List(items) => ArrayAttribute::new(
                context,
                &items.iter().map(|item| self.attribute(item)).collect::<Result<Vec<_>>>()?,
            )
            .into(),
            Attribute::Dialect(text) => ir::Attribute::parse(context, text)
                .ok_or_else(|| Error::Mlir(format!("cannot parse {text}")))?,
        })
    }

    fn types(&self, body: &Block, ids: &[ValueId]) -> Result<Vec<Type<'c>>> {
        ids.iter().map(|&id| self.tensor_type(body.types[id])).collect()
    }

    fn tensor_type(&self, shape: &Shape) -> Result<Type<'c>> {
        let element = self.elements.iter().find(|(dtype, _)| *dtype == shape.dtype());
        let (_, element) = element
            .ok_or_else(|| Error::Mlir(format!("there is no type for {}", shape.dtype())))?;
        let sizes: Vec<u64> = shape.sizes().map(|size| size as u64).collect();
        Ok(RankedTensorType::new(&sizes, *element, None).into())
    }

    fn location(&self, place: Place) -> Location<'c> {
        match place {
            Place::Line(at) => {
                let (line, column) = (at.line() as usize, at.column() as usize);
                Location::new(self.context, stable_path(at.file()), line, column)
            }
            Place::Label(label) => {
                Location::name(self.context, label, Location::unknown(self.context))
            }
        }
    }
}

fn look_up<'c, 'a>(
    values: &[Option<Value<'c, 'a>>],
    ids: &[ValueId],
) -> Result<Vec<Value<'c, 'a>>> {
    ids.iter()
        .map(|&id| {
            values[id].ok_or_else(|| Error::Mlir("a value is used before it is defined".into()))
        })
        .collect()
}

#[test]
fn paths_do_not_depend_on_the_build_folder() {
    assert_eq!(stable_path("examples/mnist/model.rs"), "examples/mnist/model.rs");
    assert_eq!(stable_path("/home/a/src/registry/net-1.0/src/layers/mlp.rs"), "src/layers/mlp.rs");
    assert_eq!(stable_path("../elsewhere/src/lib.rs"), "src/lib.rs");
    assert_eq!(stable_path("/opt/net/build.rs"), "build.rs");
}
