//! Leaves ignored rows out of the matrix products.

use candle_core::backend::BackendDevice;
use candle_core::{DType, Layout, Result};

use crate::backend::{Backend, Call};
use crate::job::View;
use crate::ops::dense::Dense;

/// What Candle's `index_select` gives zeros for.
const NO_ROW: u32 = u32::MAX;

/// The rows that are not ignored.
pub struct KeptRows<B> {
    /// Their class ids.
    pub ids: B,
    pub count: usize,
    all: usize,
    /// The place of each among all rows, and of each row among them.
    sources: B,
    places: B,
}

impl<B: Backend> KeptRows<B> {
    /// It waits for the class ids, and gives `None` if no row is ignored.
    pub fn find(call: Call<B>, ids: View<B>, ignored: [i64; 2]) -> Result<Option<Self>> {
        let ids = call.convert(ids, DType::I64)?.to_cpu_storage()?;
        let ids = ids.as_slice::<i64>()?;
        let (mut kept, mut sources, mut places) = (vec![], vec![], vec![NO_ROW; ids.len()]);
        for (row, id) in ids
            .iter()
            .enumerate()
            .filter(|(_, id)| !ignored.contains(id))
        {
            places[row] = kept.len() as u32;
            sources.push(row as u32);
            kept.push(*id);
        }
        let count = kept.len();
        if count == ids.len() {
            return Ok(None);
        }
        // A device may have no storage of no elements.
        kept.push(0);
        sources.push(0);
        Ok(Some(Self {
            ids: call.device.storage_from_slice(&kept)?,
            count,
            all: ids.len(),
            sources: call.device.storage_from_slice(&sources)?,
            places: call.device.storage_from_slice(&places)?,
        }))
    }

    /// The kept rows of a tensor that has `width` values for each row.
    pub fn gather(&self, values: &Dense<B>, width: usize) -> Result<B> {
        let (layout, indices) = (
            values.layout(&[self.all, width], 0),
            Layout::contiguous(self.count),
        );
        values
            .storage()
            .index_select(&self.sources, &layout, &indices, 0)
    }

    /// The reverse, with zeros in the ignored rows.
    pub fn scatter(&self, values: B, width: usize) -> Result<B> {
        let (layout, indices) = (
            Layout::contiguous((self.count, width)),
            Layout::contiguous(self.all),
        );
        values.index_select(&self.places, &layout, &indices, 0)
    }
}
