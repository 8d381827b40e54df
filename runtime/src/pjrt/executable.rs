use std::{
    ptr,
    sync::{Arc, Mutex, PoisonError},
};

use smallvec::{SmallVec, smallvec};
use zmlc_pjrt_plugins::internal::PerProcess;
use zmlc_pjrt_sys::pjrt as sys;

use super::{Client, Context, Event, Handle, RawBuffer, RawProgram, borrowed, program::mlir};
use crate::{
    Buffer, Bytes, CompileOptions, Device, Error, Result, compile::options::encode_for_loading,
};

/// A compiled program, loaded on a client.
pub(crate) struct RawExecutable {
    /// The device-independent view of the same program. It comes first, to be dropped before the client.
    pub program: RawProgram,
    pub client: Arc<Client>,
    pub outputs: usize,
    loaded: Handle<sys::PJRT_LoadedExecutable>,
    /// What it was loaded from. Serializing a deserialized CPU executable silently drops its machine code.
    serialized: Option<Bytes>,
}

impl RawExecutable {
    /// Compiles StableHLO, as text or bytecode, under a serialized `CompileOptionsProto`.
    pub fn compile(client: &Arc<Client>, code: &[u8], options: &[u8]) -> Result<RawExecutable> {
        let program = mlir(code);
        // SAFETY: the plugin only reads the code and the options, during the call.
        unsafe {
            let args = call!(
                client.plugin,
                "compile the program",
                PJRT_Client_Compile(PJRT_Client_Compile_Args {
                    client: client.handle.0,
                    program: &raw const program,
                    compile_options: options.as_ptr().cast(),
                    compile_options_size: options.len(),
                })
            )?;
            Self::adopt(client, args.executable, None)
        }
    }

    /// Loads what [`Self::serialize`] wrote. PJRT checks almost nothing, so the caller must have
    /// matched the checksum, the plugin and the machine.
    pub fn deserialize(
        client: &Arc<Client>,
        bytes: Bytes,
        devices: usize,
        options: Option<&CompileOptions>,
    ) -> Result<RawExecutable> {
        let options =
            encode_for_loading((client.plugin, client.kind), options, &client.mesh_ids(devices)?);
        // SAFETY: the plugin only reads the bytes, during the call.
        unsafe {
            let args = call!(
                client.plugin,
                "load an executable",
                PJRT_Executable_DeserializeAndLoad(PJRT_Executable_DeserializeAndLoad_Args {
                    client: client.handle.0,
                    serialized_executable: bytes.as_ptr().cast(),
                    serialized_executable_size: bytes.len(),
                    overridden_serialized_compile_options: options.as_ptr().cast(),
                    overridden_serialized_compile_options_size: options.len(),
                })
            )?;
            Self::adopt(client, args.loaded_executable, Some(bytes))
        }
    }

    /// # Safety
    /// `loaded` must be an executable of `client` that nothing else owns.
    unsafe fn adopt(
        client: &Arc<Client>,
        loaded: *mut sys::PJRT_LoadedExecutable,
        serialized: Option<Bytes>,
    ) -> Result<RawExecutable> {
        let mut this = RawExecutable {
            client: client.clone(),
            outputs: 0,
            loaded: Handle(loaded),
            // SAFETY: it may be null.
            program: unsafe { RawProgram::new(client.plugin, ptr::null_mut()) },
            serialized,
        };
        // SAFETY: the caller's promise; the program handle is ours to destroy.
        unsafe {
            let args = call!(
                client.plugin,
                "inspect an executable",
                PJRT_LoadedExecutable_GetExecutable(PJRT_LoadedExecutable_GetExecutable_Args {
                    loaded_executable: loaded,
                })
            )?;
            this.program = RawProgram::new(client.plugin, args.executable);
        }
        this.outputs = this.program.outputs()?;
        Ok(this)
    }

    pub fn serialize(&self) -> Result<Vec<u8>> {
        if let Some(bytes) = &self.serialized {
            return Ok(bytes.to_vec());
        }
        self.program.serialize()
    }

    /// Starts the program on one device, and lets `collect` take each output by its index. `inputs`
    /// must fill each gap of `weights`, by position. The caller must have checked the arguments
    /// against the signature, and must keep `self` and `context` until the event is ready.
    #[inline]
    pub fn execute<'a, R>(
        &self,
        device: usize,
        context: &Context,
        weights: &ArgumentList,
        inputs: impl Iterator<Item = (usize, &'a RawBuffer)>,
        collect: impl FnOnce(&mut Outputs<'_>) -> R,
    ) -> Result<(R, Event)> {
        let mut handles = SmallVec::<[_; 16]>::from_slice(&weights.handles);
        inputs.for_each(|(position, buffer)| handles[position] = Argument(buffer.handle.0));
        let mut outputs = Outputs {
            client: &self.client,
            device,
            handles: smallvec![ptr::null_mut(); self.outputs],
        };
        let lists = ([handles.as_ptr().cast()], [outputs.handles.as_mut_ptr()]);
        let (mut events, on) = ([ptr::null_mut()], self.client.devices[device].handle.0);
        // SAFETY: the arguments are live, there is room for every output, and the event is ours.
        let event = unsafe {
            self.start(context, (&lists.0, handles.len()), &lists.1, &mut events, on, 0)?;
            Event::new(&self.client, events[0], "run the program")
        };
        Ok((collect(&mut outputs), event))
    }

    /// # Safety
    /// The three slices must have an item for each device: `count` live arguments, room for every
    /// output, and room for an event. `device` is the only one, or null for those it was compiled for.
    #[inline]
    unsafe fn start(
        &self,
        context: &Context,
        (arguments, count): (&[*const *mut sys::PJRT_Buffer], usize),
        outputs: &[*mut *mut sys::PJRT_Buffer],
        events: &mut [*mut sys::PJRT_Event],
        device: *mut sys::PJRT_Device,
        launch_id: i32,
    ) -> Result<()> {
        let mut options = sys::PJRT_ExecuteOptions {
            struct_size: size_of::<sys::PJRT_ExecuteOptions>(),
            context: context.handle.0,
            launch_id,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.client.plugin,
                "run the program",
                PJRT_LoadedExecutable_Execute(PJRT_LoadedExecutable_Execute_Args {
                    executable: self.loaded.0,
                    options: &raw mut options,
                    argument_lists: arguments.as_ptr(),
                    num_devices: arguments.len(),
                    num_args: count,
                    output_lists: outputs.as_ptr(),
                    device_complete_events: events.as_mut_ptr(),
                    execute_device: device,
                })
            )
            .map(drop)
        }
    }

    /// Checks that it runs on the client's first `count` devices, in their order.
    pub fn check_devices(&self, count: usize) -> Result<()> {
        // SAFETY: the executable is live, and owns the list.
        let theirs = unsafe {
            let list = call!(
                self.client.plugin,
                "inspect an executable",
                PJRT_LoadedExecutable_AddressableDevices(
                    PJRT_LoadedExecutable_AddressableDevices_Args { executable: self.loaded.0 }
                )
            )?;
            borrowed(list.addressable_devices, list.num_addressable_devices)
        };
        let ours = self.client.devices.iter().take(count).map(|device| device.handle.0);
        match theirs.len() == count && ours.eq(theirs.iter().copied()) {
            true => Ok(()),
            false => Err(Error::Signature(format!(
                "it is for the first {count} devices, but the program is not"
            ))),
        }
    }

    /// Like [`execute`](Self::execute), on as many of the first devices as `weights` has items.
    pub fn execute_on_all<'a, I: Iterator<Item = (usize, &'a RawBuffer)>>(
        &self,
        context: &Context,
        weights: &[ArgumentList],
        inputs: impl Fn(usize) -> I,
    ) -> Result<(Vec<Outputs<'_>>, Event)> {
        // Two calls that reached the devices in different orders would wait for each other.
        // It holds the last launch id. Collectives meet by that id across the whole process, so two
        // calls that shared one would mix their data, even on different clients.
        static LAUNCHING: PerProcess<Mutex<i32>> = PerProcess::new(Mutex::default);

        let (mut arguments, mut outputs) = (Vec::new(), Vec::new());
        for (device, weights) in weights.iter().enumerate() {
            let mut handles = weights.handles.to_vec();
            inputs(device)
                .for_each(|(position, buffer)| handles[position] = Argument(buffer.handle.0));
            arguments.push(handles);
            outputs.push(Outputs {
                client: &self.client,
                device,
                handles: smallvec![ptr::null_mut(); self.outputs],
            });
        }
        let argument_lists: Vec<_> = arguments.iter().map(|list| list.as_ptr().cast()).collect();
        let output_lists: Vec<_> =
            outputs.iter_mut().map(|list| list.handles.as_mut_ptr()).collect();
        let mut events = vec![ptr::null_mut(); weights.len()];
        let mut launch_id = LAUNCHING.get().lock().unwrap_or_else(PoisonError::into_inner);
        *launch_id = launch_id.checked_add(1).unwrap_or(1);
        // SAFETY: as in `execute`, with the two lists and an event for each device.
        unsafe {
            let lists = (&argument_lists[..], arguments[0].len());
            self.start(context, lists, &output_lists, &mut events, ptr::null_mut(), *launch_id)?;
            let events =
                events.into_iter().map(|event| Event::new(&self.client, event, "run the program"));
            Ok((outputs, Event::all(events)))
        }
    }
}

/// A program's arguments as PJRT takes them, with the weights in place and a gap for each input.
pub(crate) struct ArgumentList {
    handles: Box<[Argument]>,
    /// What the handles point at.
    _weights: Vec<Arc<Buffer>>,
}

/// A borrowed [`Handle`], so that a list of them is copied as plain memory.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Argument(*mut sys::PJRT_Buffer);

// SAFETY: as for `Handle`.
unsafe impl Send for Argument {}
// SAFETY: as for `Handle`.
unsafe impl Sync for Argument {}

impl ArgumentList {
    /// `weights` has an item for each argument, which is `None` for an input and otherwise on `device`.
    pub fn new(device: &Device, weights: &[Option<Arc<Buffer>>]) -> ArgumentList {
        let handle = |weight: &Option<Arc<Buffer>>| {
            let shard = weight.as_ref().and_then(|weight| weight.shard_on(device));
            Argument(shard.map_or(ptr::null_mut(), |shard| shard.handle.0))
        };
        ArgumentList {
            handles: weights.iter().map(handle).collect(),
            _weights: weights.iter().flatten().cloned().collect(),
        }
    }
}

/// The results of one execution. Those that nobody takes are freed.
pub(crate) struct Outputs<'a> {
    client: &'a Arc<Client>,
    device: usize,
    handles: SmallVec<[*mut sys::PJRT_Buffer; 8]>,
}

impl Outputs<'_> {
    #[inline]
    pub fn take(&mut self, index: usize) -> Option<RawBuffer> {
        let handle = std::mem::replace(&mut self.handles[index], ptr::null_mut());
        // SAFETY: the execution gave us the buffer, and the list no longer has it.
        (!handle.is_null()).then(|| unsafe { RawBuffer::new(self.client, self.device, handle) })
    }
}

impl Drop for Outputs<'_> {
    fn drop(&mut self) {
        (0..self.handles.len()).for_each(|index| drop(self.take(index)));
    }
}

impl Drop for RawExecutable {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        unsafe {
            let _ = call!(
                self.client.plugin,
                "destroy an executable",
                PJRT_LoadedExecutable_Destroy(PJRT_LoadedExecutable_Destroy_Args {
                    executable: self.loaded.0,
                })
            );
        }
    }
}
