//! One call of cuBLASLt. Unlike Candle's handle, it can take alpha from device memory without a change
//! of mode that other threads would see.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::cuda::cudarc::cublaslt::result::{self as lt, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType_t as Type,
};
use candle_core::{DType, Layout};

type Outcome<T> = std::result::Result<T, CublasError>;

/// One for each GPU, for good. Threads and streams may share it.
pub fn handle(ordinal: usize) -> Outcome<sys::cublasLtHandle_t> {
    static HANDLES: LazyLock<Mutex<HashMap<usize, usize>>> = LazyLock::new(Mutex::default);
    let mut handles = HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
    let handle = match handles.get(&ordinal) {
        Some(&handle) => handle,
        None => lt::create_handle()? as usize,
    };
    handles.insert(ordinal, handle);
    Ok(handle as _)
}

/// The transpose of a matrix, as cuBLAS sees it: dense columns, which it may have to transpose.
pub struct Matrix {
    dtype: DType,
    pub address: u64,
    pub column_len: u64,
    pub columns: u64,
    pub column_stride: i64,
    transpose: bool,
}

impl Matrix {
    pub fn new(base: u64, layout: &Layout, dtype: DType) -> Self {
        let (dims, strides) = (layout.dims(), layout.stride());
        let transpose = strides[1] != 1 || strides[0] < dims[1];
        let (dense, other) = if transpose { (0, 1) } else { (1, 0) };
        Self {
            dtype,
            address: base + (layout.start_offset() * dtype.size_in_bytes()) as u64,
            column_len: dims[dense] as u64,
            columns: dims[other] as u64,
            column_stride: strides[other] as i64,
            transpose,
        }
    }

    fn alignment(&self) -> u32 {
        1 << (self.address | 256).trailing_zeros()
    }
}

pub struct Gemm {
    /// The two factors and the result.
    pub matrices: [Matrix; 3],
    /// Alpha and beta.
    pub scalars: [*const c_void; 2],
    pub scalars_on_device: bool,
    pub workspace: (u64, usize),
}

/// One of cuBLASLt's descriptors, and the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Outcome<()>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and cuBLASLt has read the descriptor by now.
        let _ = unsafe { self.1(self.0) };
    }
}

impl Gemm {
    /// # Safety
    ///
    /// Every address must be valid until the product has run.
    pub unsafe fn queue(
        &self,
        handle: sys::cublasLtHandle_t,
        stream: sys::cudaStream_t,
    ) -> Outcome<()> {
        let (data, compute, scale) = match self.matrices[0].dtype {
            DType::F64 => (
                Type::CUDA_R_64F,
                Compute::CUBLAS_COMPUTE_64F,
                Type::CUDA_R_64F,
            ),
            DType::F16 => (
                Type::CUDA_R_16F,
                Compute::CUBLAS_COMPUTE_32F,
                Type::CUDA_R_32F,
            ),
            DType::BF16 => (
                Type::CUDA_R_16BF,
                Compute::CUBLAS_COMPUTE_32F,
                Type::CUDA_R_32F,
            ),
            // As the layer that this replaces would.
            _ if candle_core::cuda::gemm_reduced_precision_f32() => (
                Type::CUDA_R_32F,
                Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
                Type::CUDA_R_32F,
            ),
            _ => (
                Type::CUDA_R_32F,
                Compute::CUBLAS_COMPUTE_32F,
                Type::CUDA_R_32F,
            ),
        };
        let layout = |matrix: &Matrix| {
            let layout = lt::create_matrix_layout(
                if matrix.dtype == DType::F32 {
                    Type::CUDA_R_32F
                } else {
                    data
                },
                matrix.column_len,
                matrix.columns,
                matrix.column_stride,
            );
            layout.map(|layout| Owned(layout, lt::destroy_matrix_layout))
        };
        let [a, b, c] = &self.matrices;
        let layouts = [layout(a)?, layout(b)?, layout(c)?];
        let [a_layout, b_layout, c_layout] = layouts.each_ref().map(|layout| layout.0);

        let operation = Owned(
            lt::create_matmul_desc(compute, scale)?,
            lt::destroy_matmul_desc,
        );
        for (setting, on) in [
            (Setting::CUBLASLT_MATMUL_DESC_TRANSA, a.transpose),
            (Setting::CUBLASLT_MATMUL_DESC_TRANSB, b.transpose),
            (
                Setting::CUBLASLT_MATMUL_DESC_POINTER_MODE,
                self.scalars_on_device,
            ),
        ] {
            let value = i32::from(on);
            // SAFETY: each of these is an i32, in which 1 means transposed, or on the device.
            unsafe {
                lt::set_matmul_desc_attribute(operation.0, setting, (&raw const value).cast(), 4)
            }?;
        }

        let preferences = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        let prefer = |preference, bytes: &[u8]| {
            // SAFETY: cuBLASLt checks the size against the preference.
            unsafe {
                lt::set_matmul_pref_attribute(
                    preferences.0,
                    preference,
                    bytes.as_ptr().cast(),
                    bytes.len(),
                )
            }
        };
        let (workspace, workspace_bytes) = self.workspace;
        prefer(
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            &(workspace_bytes as u64).to_ne_bytes(),
        )?;
        // Partial sums in the output's dtype would be rounded to a half.
        let f32_sums =
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        for (preference, value) in [
            (
                Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                f32_sums,
            ),
            (
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                a.alignment(),
            ),
            (
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                b.alignment(),
            ),
            (
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                c.alignment(),
            ),
            (
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                c.alignment(),
            ),
        ] {
            prefer(preference, &value.to_ne_bytes())?;
        }

        let [alpha, beta] = self.scalars;
        // SAFETY: the descriptors are alive, and the caller vouches for the addresses.
        unsafe {
            let choice = lt::get_matmul_algo_heuristic(
                handle,
                operation.0,
                a_layout,
                b_layout,
                c_layout,
                c_layout,
                preferences.0,
            )?;
            lt::matmul(
                handle,
                operation.0,
                alpha,
                beta,
                a.address as _,
                a_layout,
                b.address as _,
                b_layout,
                c.address as _,
                c_layout,
                c.address as _,
                c_layout,
                &choice.algo,
                workspace as _,
                workspace_bytes,
                stream,
            )
        }
    }
}
