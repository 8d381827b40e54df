use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapOptions;
use smallvec::SmallVec;
use zmlc_pjrt_sys::pjrt as sys;
use zmlc_shape::AlignedBytes;

use super::{Client, Event, Handle};
use crate::{Array, DType, Error, Pending, PlatformKind, Result, Shape};

/// An array on one device.
pub(crate) struct RawBuffer {
    pub client: Arc<Client>,
    /// An index into the client's devices.
    pub device: usize,
    /// Its part of the device's ledger, which dropping it releases.
    pub counted: u64,
    /// Whether the work that fills it is known to have succeeded.
    pub is_filled: bool,
    pub(super) handle: Handle<sys::PJRT_Buffer>,
}

/// Up to this many bytes, copying costs less than arranging to share.
const SMALL: usize = 4096;

impl RawBuffer {
    /// # Safety
    /// `handle` must be a buffer on that device of `client` that nothing else owns.
    #[inline]
    pub(super) unsafe fn new(
        client: &Arc<Client>,
        device: usize,
        handle: *mut sys::PJRT_Buffer,
    ) -> RawBuffer {
        RawBuffer {
            client: client.clone(),
            device,
            counted: 0,
            is_filled: false,
            handle: Handle(handle),
        }
    }

    /// Starts an upload. The CPU client uses 64-byte-aligned data in place.
    pub fn upload(client: &Arc<Client>, device: usize, array: &Array) -> Result<RawBuffer> {
        let (data, copy) = (array.bytes().as_ptr(), array.bytes().len() <= SMALL);
        let semantics = match copy {
            true => sys::PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
            false => sys::PJRT_HostBufferSemantics_kImmutableZeroCopy,
        };
        // SAFETY: `Array` holds as many bytes as its shape says. They are copied during the call, or
        // kept until the plugin is done with them, and it never writes to an immutable buffer.
        let (buffer, done) =
            unsafe { Self::from_host(client, device, array.shape(), data, semantics)? };
        if !copy {
            let bytes = array.bytes().clone();
            done.on_ready(move || drop(bytes))?;
        }
        Ok(buffer)
    }

    /// Starts making zeros. On the CPU their pages cost nothing until they are written, and a call
    /// that they are donated to writes them in place, where it would first copy an upload.
    pub fn zeros(client: &Arc<Client>, device: usize, shape: &Shape) -> Result<RawBuffer> {
        let bytes = shape.byte_size();
        if client.kind != PlatformKind::Cpu || bytes <= SMALL {
            return Self::upload(client, device, &Array::zeros(shape.clone())?);
        }
        let mut pages = MmapOptions::new()
            .len(bytes)
            .no_reserve_swap()
            .map_anon()
            .map_err(|_| zmlc_shape::Error::OutOfMemory { bytes })?;
        // With huge pages, one row of each head of a cache would make all of it resident. A kernel
        // that refuses the advice has none.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::NoHugePage);
        let semantics = sys::PJRT_HostBufferSemantics_kMutableZeroCopy;
        // SAFETY: the pages have the shape's size, are writable, and are used by the plugin alone
        // until it is done with them. That event follows the memory through donations: it is ready
        // only once the last result that reuses the memory is gone.
        let (buffer, done) =
            unsafe { Self::from_host(client, device, shape, pages.as_mut_ptr(), semantics)? };
        done.on_ready(move || drop(pages))?;
        Ok(buffer)
    }

    /// Gives the buffer, and the event of the plugin being done with `data`.
    ///
    /// # Safety
    /// `data` must hold an array of `shape`, and be kept as `semantics` demands.
    unsafe fn from_host(
        client: &Arc<Client>,
        device: usize,
        shape: &Shape,
        data: *const u8,
        semantics: sys::PJRT_HostBufferSemantics,
    ) -> Result<(RawBuffer, Event)> {
        let dims: SmallVec<[i64; 8]> = shape.sizes().map(|size| size as i64).collect();
        let type_ = buffer_type(shape.dtype())?;
        // SAFETY: the caller's promise; the buffer and the event are ours.
        unsafe {
            let args = call!(
                client.plugin,
                "upload an array",
                PJRT_Client_BufferFromHostBuffer(PJRT_Client_BufferFromHostBuffer_Args {
                    client: client.handle.0,
                    data: data.cast(),
                    type_,
                    dims: dims.as_ptr(),
                    num_dims: dims.len(),
                    host_buffer_semantics: semantics,
                    device: client.devices[device].handle.0,
                })
            )?;
            let done = Event::new(client, args.done_with_host_buffer, "upload an array");
            Ok((RawBuffer::new(client, device, args.buffer), done))
        }
    }

    /// The event for the transfer or execution that fills this buffer.
    pub fn ready(&self) -> Result<Event> {
        // SAFETY: the buffer is live, and the event is ours.
        unsafe {
            let args = call!(
                self.client.plugin,
                "watch a buffer",
                PJRT_Buffer_ReadyEvent(PJRT_Buffer_ReadyEvent_Args { buffer: self.handle.0 })
            )?;
            Ok(Event::new(&self.client, args.event, "fill a buffer"))
        }
    }

    /// Starts a download. `shape` is the buffer's own; the plugin refuses a destination that is too small.
    pub fn download(&self, shape: &Shape) -> Result<Pending<Array>> {
        let mut bytes = AlignedBytes::zeroed(shape.byte_size())?;
        // Without this, a device that stores the array transposed would deliver it so.
        let minor_to_major: SmallVec<[i64; 8]> = (0..shape.rank() as i64).rev().collect();
        let tiled = sys::PJRT_Buffer_MemoryLayout_Tiled {
            struct_size: size_of::<sys::PJRT_Buffer_MemoryLayout_Tiled>(),
            minor_to_major: minor_to_major.as_ptr(),
            minor_to_major_size: minor_to_major.len(),
            ..Default::default()
        };
        let mut row_major = sys::PJRT_Buffer_MemoryLayout {
            struct_size: size_of::<sys::PJRT_Buffer_MemoryLayout>(),
            __bindgen_anon_1: sys::PJRT_Buffer_MemoryLayout__bindgen_ty_1 { tiled },
            type_: sys::PJRT_Buffer_MemoryLayout_Type_Tiled,
            ..Default::default()
        };
        // SAFETY: the destination is on the heap, and `Pending` keeps it, unread, until the event is ready.
        let event = unsafe {
            let args = call!(
                self.client.plugin,
                "download a buffer",
                PJRT_Buffer_ToHostBuffer(PJRT_Buffer_ToHostBuffer_Args {
                    src: self.handle.0,
                    host_layout: &raw mut row_major,
                    dst: bytes.as_mut_ptr().cast(),
                    dst_size: bytes.len(),
                })
            )?;
            Event::new(&self.client, args.event, "download a buffer")
        };
        let (destination, shape) = (Arc::new(Mutex::new(Some(bytes))), shape.clone());
        Ok(Pending::new(event, destination.clone(), move || {
            let bytes = destination.lock().unwrap_or_else(PoisonError::into_inner).take();
            Ok(Array::from_bytes(shape, bytes.map(crate::Bytes::from).unwrap_or_default())?)
        }))
    }

    /// Downloads and waits.
    pub fn read(&self, shape: &Shape) -> Result<Array> {
        match self.on_host(shape) {
            Some(bytes) => Ok(Array::from_bytes(shape.clone(), AlignedBytes::copy_of(bytes)?)?),
            None => self.download(shape)?.wait(),
        }
    }

    /// Its bytes once they are filled, if they lie on the host as an [`Array`]'s would. The CPU client's download would wake a thread
    /// to copy them, which takes longer than most copies. It also reports any failure, which here is `None`.
    pub fn on_host(&self, shape: &Shape) -> Option<&[u8]> {
        let is_here = self.client.kind == PlatformKind::Cpu && !shape.is_empty();
        (is_here
            && (self.is_filled || self.ready().ok()?.wait().is_ok())
            && self.is_plain(shape).ok()?)
        .then_some(())?;
        let start = std::ptr::with_exposed_provenance(self.address().ok()?);
        // SAFETY: that many bytes of the host lie there, and are filled. Only a donation would
        // change them, and this borrow rules that out.
        Some(unsafe { std::slice::from_raw_parts(start, shape.byte_size()) })
    }

    /// Whether the device stores it as an [`Array`] of `shape` would.
    fn is_plain(&self, shape: &Shape) -> Result<bool> {
        let (plugin, buffer) = (self.client.plugin, self.handle.0);
        // SAFETY: the buffer is live, and owns the lists in its layout, whose type tells which it has.
        unsafe {
            let size = call!(
                plugin,
                "measure a buffer",
                PJRT_Buffer_OnDeviceSizeInBytes(PJRT_Buffer_OnDeviceSizeInBytes_Args { buffer })
            )?;
            if size.on_device_size_in_bytes != shape.byte_size() || shape.rank() < 2 {
                return Ok(size.on_device_size_in_bytes == shape.byte_size());
            }
            let layout = call!(
                plugin,
                "get a buffer's layout",
                PJRT_Buffer_GetMemoryLayout(PJRT_Buffer_GetMemoryLayout_Args { buffer })
            )?
            .layout;
            Ok(layout.type_ == sys::PJRT_Buffer_MemoryLayout_Type_Tiled && {
                let tiled = layout.__bindgen_anon_1.tiled;
                let order =
                    std::slice::from_raw_parts(tiled.minor_to_major, tiled.minor_to_major_size);
                tiled.num_tiles == 0 && order.is_sorted_by(|minor, major| minor > major)
            })
        }
    }

    /// Starts a copy to another device of the same client.
    pub fn copy_to(&self, device: usize) -> Result<RawBuffer> {
        // SAFETY: the buffer and the device are live, and the copy is ours.
        unsafe {
            let args = call!(
                self.client.plugin,
                "copy a buffer",
                PJRT_Buffer_CopyToDevice(PJRT_Buffer_CopyToDevice_Args {
                    buffer: self.handle.0,
                    dst_device: self.client.devices[device].handle.0,
                })
            )?;
            Ok(RawBuffer::new(&self.client, device, args.dst_buffer))
        }
    }

    /// Where the data lies in the device's address space.
    pub fn address(&self) -> Result<usize> {
        // SAFETY: the buffer is live.
        let args = unsafe {
            call!(
                self.client.plugin,
                "locate a buffer",
                PJRT_Buffer_UnsafePointer(PJRT_Buffer_UnsafePointer_Args { buffer: self.handle.0 })
            )?
        };
        Ok(args.buffer_pointer)
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        // SAFETY: we own the handle. PJRT keeps the memory for work that is still using it.
        let _ = unsafe {
            call!(
                self.client.plugin,
                "destroy a buffer",
                PJRT_Buffer_Destroy(PJRT_Buffer_Destroy_Args { buffer: self.handle.0 })
            )
        };
        self.client.devices[self.device].ledger.release(self.counted);
    }
}

fn buffer_type(dtype: DType) -> Result<sys::PJRT_Buffer_Type> {
    Ok(match dtype {
        DType::Bool => sys::PJRT_Buffer_Type_PRED,
        DType::I4 => sys::PJRT_Buffer_Type_S4,
        DType::I8 => sys::PJRT_Buffer_Type_S8,
        DType::I16 => sys::PJRT_Buffer_Type_S16,
        DType::I32 => sys::PJRT_Buffer_Type_S32,
        DType::I64 => sys::PJRT_Buffer_Type_S64,
        DType::U4 => sys::PJRT_Buffer_Type_U4,
        DType::U8 => sys::PJRT_Buffer_Type_U8,
        DType::U16 => sys::PJRT_Buffer_Type_U16,
        DType::U32 => sys::PJRT_Buffer_Type_U32,
        DType::U64 => sys::PJRT_Buffer_Type_U64,
        DType::F8E4M3FN => sys::PJRT_Buffer_Type_F8E4M3FN,
        DType::F8E5M2 => sys::PJRT_Buffer_Type_F8E5M2,
        DType::F16 => sys::PJRT_Buffer_Type_F16,
        DType::BF16 => sys::PJRT_Buffer_Type_BF16,
        DType::F32 => sys::PJRT_Buffer_Type_F32,
        DType::F64 => sys::PJRT_Buffer_Type_F64,
        DType::Complex64 => sys::PJRT_Buffer_Type_C64,
        DType::Complex128 => sys::PJRT_Buffer_Type_C128,
        other => return Err(Error::Unsupported(format!("PJRT has no type for {other}"))),
    })
}
