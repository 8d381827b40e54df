//! The `main` of a sharded program. It takes whole arrays, and hands each device its parts of them.

use melior::{
    dialect::func,
    ir::{
        self, BlockLike, RegionLike, Value,
        attribute::{StringAttribute, TypeAttribute},
        operation::{OperationBuilder, OperationLike},
        r#type::FunctionType,
    },
};
use zmlc_runtime::{Mesh, Shape, Signature};

use super::{Attribute, Entries, Lowering, mlir_error};
use crate::Result;

impl<'c> Lowering<'c> {
    /// Its axes are known by their positions, so that no user's name is parsed.
    pub(super) fn mesh(&self, mesh: &Mesh) -> Result<ir::Operation<'c>> {
        let axes = mesh.axes().enumerate().map(|(at, (_, size))| format!("\"m{at}\"={size}"));
        let axes = Attribute::Dialect(format!("#sdy.mesh<[{}]>", list(axes)));
        let name = self.named("sym_name", StringAttribute::new(self.context, "mesh"));
        OperationBuilder::new("sdy.mesh", self.location(self.graph.location))
            .add_attributes(&[name, self.named("mesh", self.attribute(&axes)?)])
            .build()
            .map_err(mlir_error)
    }

    /// The graph is that of one device. `arguments` has the other attributes of each parameter.
    pub(super) fn sharded_main(
        &self,
        signature: &Signature,
        mesh: &Mesh,
        arguments: Vec<Entries>,
    ) -> Result<ir::Operation<'c>> {
        let (main, location) = (&self.graph.main, self.location(self.graph.location));
        let describe = |shape: &Shape, split: &[Option<String>]| {
            let over = |axis: usize| mesh.position(split.get(axis)?.as_ref()?);
            let axes = (0..shape.rank())
                .map(|axis| over(axis).map_or("{}".into(), |at| format!("{{\"m{at}\"}}")));
            Ok((self.tensor_type(shape)?, format!("<@mesh, [{}]>", list(axes))))
        };
        let (inputs, taken): (Vec<_>, Vec<_>) = signature
            .parameters()
            .iter()
            .map(|it| describe(&it.shape, &it.split))
            .collect::<Result<_>>()?;
        // What a program reports besides its outputs is whole on every device.
        let reports = main.results[signature.outputs().len()..]
            .iter()
            .map(|&id| describe(main.types[id], &[]));
        let outputs =
            signature.outputs().iter().map(|it| describe(&it.shape, &it.split)).chain(reports);
        let (outputs, given): (Vec<_>, Vec<_>) = outputs.collect::<Result<_>>()?;

        let block = ir::Block::new(&Vec::from_iter(inputs.iter().map(|&it| (it, location))));
        let operands =
            (0..inputs.len()).map(|at| Ok(block.argument(at).map_err(mlir_error)?.into()));
        let operands: Vec<Value<'c, '_>> = operands.collect::<Result<_>>()?;
        let axes = (0..mesh.axes().len()).map(|at| format!("\"m{at}\""));
        let settings = [
            ("in_shardings", format!("#sdy.sharding_per_value<[{}]>", taken.join(", "))),
            ("out_shardings", format!("#sdy.sharding_per_value<[{}]>", given.join(", "))),
            ("manual_axes", format!("#sdy<manual_axes{{{}}}>", list(axes))),
        ];
        let settings = settings
            .into_iter()
            .map(|(name, text)| Ok(self.named(name, self.attribute(&Attribute::Dialect(text))?)));
        let parameters = [&main.arguments[..], &main.captures].concat();
        let each = OperationBuilder::new("sdy.manual_computation", location)
            .add_attributes(&settings.collect::<Result<Vec<_>>>()?)
            .add_operands(&operands)
            .add_results(&outputs)
            .add_regions([self.region(main, &parameters, &[], "sdy.return", location)?]);
        let each = block.append_operation(each.build().map_err(mlir_error)?);
        block.append_operation(func::r#return(
            &Vec::from_iter(each.results().map(Value::from)),
            location,
        ));
        let region = ir::Region::new();
        region.append_block(block);

        let with = |(mut entries, split): (Entries, String)| {
            entries.push((
                "sdy.sharding".to_owned(),
                Attribute::Dialect(format!("#sdy.sharding{split}")),
            ));
            entries
        };
        let lists = [
            arguments.into_iter().zip(taken).map(with).collect(),
            given.into_iter().map(|it| with((Vec::new(), it))).collect(),
        ];
        let own = TypeAttribute::new(FunctionType::new(self.context, &inputs, &outputs).into());
        Ok(func::func(
            self.context,
            StringAttribute::new(self.context, "main"),
            own,
            region,
            &self.annotations(lists)?,
            location,
        ))
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}
