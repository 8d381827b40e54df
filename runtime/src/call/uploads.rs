//! Putting weights, inputs and zeros on an executable's devices, laid out as it takes them.

use zmlc_shape::Escaped;

use crate::{
    Array, Buffer, Error, Executable, Parameter, Params, Result, Role, Value, Weights,
    call::{arg::Given, sharded::Reservations, sources::WeightFiles},
    data::{
        blocks::array_to_upload,
        layout::Layout,
        overlap::{WINDOW, overlapped},
    },
    pjrt::RawBuffer,
};

impl Executable {
    /// Uploads the weights that the program takes, for [`bind`](Self::bind). A sharded program's are
    /// split over its devices; for any other, this is [`Platform::upload`](crate::Platform::upload) of only those.
    ///
    /// For a model that was loaded from several files, call it with each, and [merge](Params::merge) the results.
    pub fn upload_weights(&self, weights: &Weights) -> Result<Params> {
        let (root, parameters) = (weights.root(), self.signature().parameters().iter().enumerate());
        let files = WeightFiles::of(self.signature().weights());
        // Each with its name in these weights. Those of the other files are left out.
        let wanted =
            parameters.filter(|(_, it)| it.role == Role::Weight).filter_map(|(at, weight)| {
                let (name, named) = (&weight.name, root.id(&weight.name));
                match files.own(weight) {
                    Some(own) if root.id(&own.name) == Some(own.id) => {
                        Some((at, weight, &own.name))
                    }
                    Some(_)
                        if named.is_none()
                            || files.check_stand_in(weight, Some(named)).is_err() =>
                    {
                        None
                    }
                    _ => Some((at, weight, name)),
                }
            });
        let bytes = wanted.clone().map(|(position, ..)| self.program.bytes_of(position));
        let request = format_args!("upload the weights");
        let mut reserved =
            Reservations::new(self.devices(), bytes.fold(0, u64::saturating_add), request)?;
        let start = |(position, weight, name): (usize, &Parameter, &String)| {
            let array = array_to_upload(&root, name, Some(&weight.shape), &self.devices()[0])?;
            let buffer = self.enqueue_reserved(position, &array, &mut reserved)?;
            Ok(((name.clone(), buffer), array.bytes().len() as u64))
        };
        let buffers = overlapped(wanted, WINDOW, start, |(_, buffer)| buffer.wait())?;
        Ok(Params::from_iter(buffers).uploaded_from(&root))
    }

    /// Uploads an array for the input at a dotted path, split as the program takes it.
    pub fn upload_input(&self, input: &str, array: &Array) -> Result<Buffer> {
        let &Layout::Leaf(index) = self.input_layout(input)? else {
            return Err(Error::Structure {
                expected: "one array".into(),
                got: format!("the fields of `{}`", Escaped(input)),
            });
        };
        // A call checks the sizes that vary.
        if !self.signature().ranges().is_empty() {
            return self.devices[0].upload(array);
        }
        let buffer = self.enqueue_for(self.program.positions[index], array)?;
        buffer.wait().map(|()| buffer)
    }

    /// Zeros on the device for the input, or group of inputs, at a dotted path: a fresh cache, say.
    ///
    /// On the CPU, a page of them takes neither time nor resident memory until a call writes to it.
    pub fn zeros(&self, input: &str) -> Result<Value> {
        let (program, layout) = (&*self.program, self.input_layout(input)?);
        let request = format_args!("make zeros for `{}`", Escaped(input));
        let mut reserved = Reservations::new(self.devices(), self.input_bytes(layout), request)?;
        Value::from_layout(layout, &mut |index| {
            let (shape, placement) =
                (&program.input(index).shape, program.placement(program.positions[index]));
            let buffer = reserved.fill(shape, placement, |device, part| {
                RawBuffer::zeros(&device.client, device.index, part)
            })?;
            buffer.wait().map(|()| buffer)
        })
    }

    /// Starts uploading the parameter at `position`.
    pub(crate) fn enqueue_for(&self, position: usize, array: &Array) -> Result<Buffer> {
        let (bytes, shape) = (self.program.bytes_of(position), array.shape());
        let mut reserved =
            Reservations::new(self.devices(), bytes, format_args!("upload {shape}"))?;
        self.enqueue_reserved(position, array, &mut reserved)
    }

    fn enqueue_reserved(
        &self,
        position: usize,
        array: &Array,
        reserved: &mut Reservations<'_>,
    ) -> Result<Buffer> {
        self.check(position, &Given::Host(std::borrow::Cow::Borrowed(array)))?;
        reserved.upload(array, self.program.placement(position))
    }

    fn input_layout(&self, input: &str) -> Result<&Layout> {
        let names = self.program.inputs.children().iter().map(|(name, _)| &**name);
        self.program.inputs.get(input).ok_or_else(|| Error::not_found("input", input, names))
    }

    fn input_bytes(&self, layout: &Layout) -> u64 {
        match layout {
            Layout::Leaf(index) => self.program.bytes_of(self.program.positions[*index]),
            Layout::Branch(children) => children
                .iter()
                .map(|(_, child)| self.input_bytes(child))
                .fold(0, u64::saturating_add),
        }
    }
}
