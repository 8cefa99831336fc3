"""Lines of NumPy code. The last expression of each is its result, and `running.py` has its names.

Each result has NumPy's dtype, unless the line ends with the one that oprt's rules give.
"""

# These run on each device.
EVERYDAY = """
np.exp(-x * x / 2) / np.sqrt(2 * np.pi)  # float32
np.log(p) + np.log1p(p) - np.log2(p) * np.log10(p) + np.expm1(x) + np.exp2(x)
np.sin(x) * np.cos(y) + np.tan(p) + np.tanh(x) + np.sinh(x) - np.cosh(y)
np.arctan2(y, x) + np.arcsin(p) * np.arccos(p) + np.arctan(x) + np.hypot(x, y)
np.arcsinh(x) + np.arccosh(1 + p) + np.arctanh(p) + np.cbrt(x)
np.abs(x) ** 1.5 + np.power(p, y) + np.square(x) + np.reciprocal(p)
np.floor(x) + np.ceil(y) + np.trunc(x) + np.rint(y) + np.sign(x)
np.round(x, 2)
np.maximum(x, 0) + np.minimum(x, y)
np.fmax(holes, y) - np.fmin(y, holes)
np.logaddexp(0, 50 * x)
np.deg2rad(x) + np.rad2deg(y)
np.sinc(x - x[0, 0])
np.heaviside(np.round(x), 0.5)
np.isnan(edges) | np.isinf(edges) & np.signbit(edges)
np.isfinite(edges)
np.nan_to_num(edges)
np.isclose(x, x + y * 1e-5)
np.allclose(x, y)
np.array_equal(i, i + 0)
np.logical_and(x > 0, np.logical_not(m)) | np.logical_xor(i, m)
x % 0.75 + x // 0.75
divmod(i, -4)
(i << 3) ^ (i >> 1) & ~i
np.mod(i, 3) + np.floor_divide(7, i | 1) + np.fmod(i, 3)
np.where(x > 0, x, 0.1 * x)
np.where(m, 1, -1)
np.where(m, 1.0, 0.0)  # float32
np.select([x < -1, x > 1], [-x, x * x], 0)
np.clip(x, -1, 1)
np.clip(big, 0, 2**30)
x.clip(min=0)
np.polyval(v, x)
special.erf(x) + special.erfc(y)
special.expit(40 * x)
special.ndtr(x)
special.logit(p)
special.xlogy(np.floor(2 * p), p)
np.sqrt(t) * x + np.exp(-t)  # float32
np.float32(2) * x - np.int64(1)  # float32
np.ones(6) + x
np.arange(6) < x
np.eye(4) @ x
x + np.zeros(x.shape, x.dtype)
x.astype(np.int32) + x.astype(int)
x * x.dtype.type(0.5) + np.finfo(x.dtype).eps
np.sum(x)
np.sum(x * y, axis=1, keepdims=True)
x.sum(axis=0, dtype=np.float64)
np.sum(x, where=m)
np.mean(cube, axis=(0, 2))
np.mean(m)  # float32
(x - x.mean(0)) / x.std(0)
np.var(x, axis=1, ddof=1)
np.prod(p, axis=1)
np.max(x, axis=1) - np.min(x, axis=1)
np.ptp(x)
np.argmax(x, axis=1)
x.argmin()
np.any(x > 1, axis=0)
(p > 0).all()
np.count_nonzero(m, axis=1)
np.average(x, axis=1, weights=p)
np.cumsum(x, axis=1)
np.cumprod(v)
np.maximum.accumulate(x, axis=1)
np.add.reduce(x)
np.logaddexp.reduce(x, axis=1)
np.subtract.outer(v, w)
np.nansum(holes, axis=1)
np.nanmean(holes, axis=1)
np.nanstd(holes)
np.nanmax(holes, axis=0)
np.nanargmin(holes, axis=1)
np.cov(x)
np.corrcoef(v, w)
np.sort(x, axis=1)
np.argsort(v)[::-1][:3]
np.sort(np.argpartition(x, 2, axis=1)[:, :2], axis=1)
np.median(x, axis=1)
np.percentile(x, [25, 75])  # float32
np.nanmedian(holes, axis=1)
np.searchsorted(grid, x)
np.digitize(x, [-1, 0, 1])
np.interp(x, grid, v)
np.bincount(labels, minlength=6)
np.bincount(labels, weights=x[:, 0], minlength=6)
np.histogram(x, bins=4, range=(-2, 2))
np.isin(i, [1, 2, 3])
np.concatenate([x, y], axis=1)
np.concatenate(([0], v))  # float32
np.stack([v, w], axis=-1)
np.vstack([x, v])
np.hstack([x, np.ones((4, 1), x.dtype)])
np.column_stack([v, w])
np.append(v, v[0])
np.split(x, 2, axis=1)
np.array_split(v, 4)
np.reshape(x, (3, -1))
x.T.ravel()
x.flatten()
np.transpose(cube, (2, 0, 1))
np.moveaxis(cube, 0, -1)
cube.swapaxes(0, 1)
np.expand_dims(v, 0).squeeze()
np.atleast_2d(v)
np.flip(x, 1)
np.rot90(x)
np.roll(x, 1, axis=0) + np.roll(x, -1, axis=1)
np.pad(x, 1)
np.pad(v, 2, mode="reflect")
np.tile(v, (2, 2))
np.repeat(v, 2)
np.broadcast_to(v, (3, 6))
np.meshgrid(v, w[:4])
np.linspace(0, t, 5)
np.zeros_like(x) + np.ones_like(x) + np.full_like(x, t)
np.zeros(3, like=x) + np.asarray([v[0], 2, t], like=v)
np.tril(x) - np.triu(x, 1)
np.diag(v)
np.diag(square)
np.trace(square)
np.take(v, labels)
np.take_along_axis(x, np.argsort(x, axis=1), axis=1)
np.delete(x, 1, axis=0)
np.unravel_index(np.argmax(x), x.shape)
sliding_window_view(v, 3).mean(axis=-1)
np.dot(x, v)
x.dot(y.T)
np.matmul(cube, x)
np.outer(v, w)
np.inner(v, w)
np.tensordot(cube, x, axes=([2], [0]))
np.einsum("ij,kj->ik", x, y)
np.einsum("ij,ij->i", x, y)
np.kron(square, x)
np.cross(x[:, :3], y[:, 3:])
np.linalg.norm(x)
x / np.linalg.norm(x, axis=1, keepdims=True)
np.linalg.norm(v, ord=1)
np.linalg.matrix_power(square, 3)
np.diff(x, axis=0)
np.gradient(x, t)
np.trapezoid(v, grid)
np.convolve(v, w[:3], mode="same")
np.correlate(v, w, mode="full")
np.apply_along_axis(lambda row: row.max() - row[0], 1, x)
np.divide(x, i, out=np.zeros_like(x), where=i != 0)
z = x.copy(); np.exp(z, out=z); z, x
z = x.copy(); z.sort(axis=0); z
z = np.empty_like(x); z.fill(t); z
z = square.copy(); np.fill_diagonal(z, np.inf); z
z = np.zeros_like(x, shape=(6, 6)); np.add.at(z, labels, x); z
z = np.zeros_like(v); np.maximum.at(z, labels, x[:, 0]); z
z = x.copy(); np.put_along_axis(z, labels[:, None], 0, axis=1); z
z = square.copy(); np.einsum("ii->i", z)[:] += 1; z.flat[1::5] *= 2; z
sliding_window_view(x.ravel(), 12) @ y[:2].ravel()
big > 16777216.5
"""

# Other arguments and awkward values. They add no kind of kernel, and run on the CPU alone.
VARIANTS = """
np.negative(x) + np.positive(x) + np.conj(x) + np.fabs(x) + np.real(x) + np.imag(x) + x.real
np.add(x, y) * np.subtract(x, 1) / np.multiply(p, 2)
np.abs(m), np.square(i), np.reciprocal(i | 1), np.negative(i), np.sign(i), np.fix(x)
np.float_power(p, 2)
np.modf(edges)
np.divmod(x, 0.75), divmod(7, i | 1)
np.copysign(x, y), np.radians(x), np.degrees(x)
np.logaddexp(edges, edges[:, None]), np.logaddexp2(edges, edges[:, None])
np.fmax(edges, edges[:, None]), np.fmin(i, 2), np.heaviside(edges, 0.5)
np.isposinf(edges), np.isneginf(edges), np.isnan(i), np.isfinite(m), np.signbit(i)
np.equal(i, 1), np.not_equal(i, 1), np.less_equal(x, y), np.greater_equal(x, y), np.greater(x, 0)
np.logical_or(x, i), np.logical_not(edges), np.invert(m), np.bitwise_or(i, 1), 1 << abs(i)
np.isclose(edges, edges[:, None]), np.isclose(edges, edges, equal_nan=True), np.isclose(m, m)
np.isclose(big, big + 1, rtol=0), np.isclose(x, y, 0.5, 0.1)
np.array_equal(holes, holes), np.array_equal(holes, holes, equal_nan=True), np.array_equal(x, v)
np.nan_to_num(edges, nan=1, posinf=2, neginf=-3), np.nan_to_num(i)
z = holes.copy(); np.nan_to_num(z, copy=False); z
np.round(30 * x, -1), np.round(7 * i, -1), np.around(i, 2), x.round(), round(v[0]), round(v[0], 1)
np.clip(x, y, None), np.clip(holes, 1, -1), x.clip(-p, p), np.clip(x, a_min=0, a_max=t)
np.where(i, x, 2), np.where(np.arange(6) > 2, x, y), np.where(m, m, False), np.where(t > 0, x, y)
np.choose(labels % 2, [x[:, 0], 5]), np.isin(i, labels, invert=True)
np.polyval([1, 2, 3], x)
np.add(i, i, dtype=np.float64), np.less(x, y, dtype=bool), np.sqrt(abs(i), dtype="float64")
np.multiply.outer([1, 2], i), np.maximum.outer(x, v)
special.logit(np.append(edges, [0.5, 0.50001])), special.entr(edges), special.log_expit(edges)
special.xlogy(edges, edges[:, None]), special.xlog1py(edges, edges[:, None])
special.rel_entr(edges, edges[:, None]), special.ndtr(edges), special.ndtr(-5 - p)
special.expm1(x), special.log1p(p), special.exp2(x), special.exp10(x), special.cbrt(x)
np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), x.nbytes, x.itemsize, np.iscomplexobj(x)
x.dtype == np.float64, x.dtype != np.float32, x.dtype == float, i.dtype in (np.int64, bool)
np.issubdtype(x.dtype, np.floating), m.dtype.kind == "b", m.dtype.name == "bool"
x.astype(np.result_type(x, i)), x.astype(np.result_type(x, t)), i.astype(x.dtype, copy=False)
np.sum(m), np.sum(i, dtype=np.int32), np.sum(x, 0, initial=2), np.sum(x, axis=()), np.sum(x[:0])
np.prod(i, 0), np.prod(x, where=m, initial=2), x.prod(axis=(0, 1), keepdims=True)
np.amax(x, initial=9), np.amin(x, 1, where=m, initial=0), np.max(x[:0], 0, initial=1), np.max(holes)
np.mean(x, 1, where=m), np.mean(i, dtype=np.float64), x.mean(dtype=np.float64, keepdims=True)
np.std(x, 1, ddof=1, where=m), x.var(keepdims=True), np.std(i, dtype=np.float64)
np.any(m, where=~m), np.all(x, axis=(0, 1), keepdims=True), m.any(1), np.count_nonzero(x)
np.argmin(holes, 1), np.argmax(m, axis=0, keepdims=True), np.nanargmax(holes)
np.average(x), np.average(x, 0, y[:, 0], returned=True), np.average(x, weights=p, keepdims=True)
np.cumsum(m), x.cumprod(0), np.nancumsum(holes, 1), np.nancumprod(holes), np.add.accumulate(x)
np.logical_or.accumulate(m, 1), np.logical_and.accumulate(m), np.minimum.accumulate(v)
np.multiply.reduce(x, None), np.maximum.reduce(x, 1), np.minimum.reduce(x), np.fmax.reduce(holes)
np.logical_and.reduce(m), np.logical_or.reduce(m, axis=1), np.logical_xor.reduce(m)
np.nanprod(holes), np.nanvar(holes, 1, ddof=1), np.nanmin(holes * np.nan), np.nanmax(i)
np.cov(x, y, rowvar=False, bias=True), np.cov(v), np.cov(v, w, ddof=0), np.corrcoef(x)
np.sort(holes, None), np.argsort(i, kind="stable"), np.partition(v, 2)[2], np.lexsort((i[0], m[0]))
np.median(holes, 0), np.median(cube, (0, 2), keepdims=True), np.median(v[:5]), np.median(edges[1:])
np.median(i)  # float32
np.quantile(x, t / 2, axis=0), np.percentile(x, 100), np.nanpercentile(holes, 30, axis=1)
np.quantile(x, [[0.1], [0.9]], axis=1, keepdims=True)  # float32
np.quantile(i, 0.3, method="lower"), np.quantile(x, 0.3, method="higher")
np.searchsorted(np.sort(edges), edges), np.searchsorted(np.sort(edges), edges, side="right")
np.searchsorted(grid[:0], v), grid.searchsorted(t), np.searchsorted(v, w, sorter=np.argsort(v))
np.searchsorted(np.sort(i.ravel()), i, "right"), np.searchsorted(big, big - 0.5 * np.ones(1))
np.digitize(i, np.arange(3, -3, -1)), np.digitize(i, np.arange(3), right=True)
np.interp(edges, grid, v, left=-1, right=t), np.interp(grid, grid, v), np.interp(x, [0], [3])
np.interp(t, [0, 1, 1, 2], [0, 1, 5, 6]), np.interp(i, [0, 1, 1, 2], [0, 1, 5, 6])
np.histogram(x, 5), np.histogram(i, [-2, 0, 1, 4]), np.histogram(x * 0, 3)
np.histogram(x, grid, density=True), np.histogram(x, grid, weights=p)
np.concatenate([x, y], None), np.concatenate(x), np.stack([i, x], dtype=np.float64)
np.hstack([v, w]), np.nansum(i), np.logspace(0, t, 3)
np.dstack([x, y]), np.column_stack([x, y[:, 0]]), np.append(x, y, axis=0), np.hstack([v[0], v])
np.split(v, [1, 4]), np.hsplit(x, 3), np.vsplit(x, [3]), np.array_split(v, 8), np.split(v, [4, 2])
x.reshape(3, 8, order="F"), np.ravel(x, "F"), x.flatten("F"), np.resize(v, (2, 7)), cube.mT
np.moveaxis(cube, [0, 1], [-1, 0]), np.expand_dims(x, (0, 3)), np.squeeze(x[:1, :1], 0)
np.atleast_1d(v[0]), np.atleast_3d(v, x, v[0]), np.broadcast_arrays(v, x[:, :1], 2)
np.flip(cube), np.fliplr(x), np.flipud(x), np.rot90(cube, -1, (2, 0)), np.rot90(x, 2)
np.roll(x, 7), np.roll(x, (1, -2), (0, 1)), np.tile(x, 2), x.repeat([1, 0, 2, 1], axis=0)
np.pad(x, ((0, 1), (2, 0)), constant_values=t), np.pad(i, 1, "wrap"), np.pad(x, [1, 2], "edge")
np.meshgrid(v, w[:2], v[:3], indexing="ij"), np.meshgrid(v, [1, 2], sparse=True), np.meshgrid(v)
np.linspace(v, w, 4, endpoint=False, axis=1), np.linspace(t, 9, 4, retstep=True)
np.linspace(-t, 9, 4, dtype=int), np.linspace(t, 2, 1), np.linspace(t, 2, 0)
np.full_like(i, 2.5), np.zeros_like(x, bool), np.full_like(x, v), np.ones_like(x, shape=2)
np.ones((2, 1), like=x), np.full(3, t, like=x), np.arange(1, 2, 0.25, like=x), np.arange(3, like=x)
np.eye(3, 4, 1, like=x), np.identity(2, like=x), np.array(v, ndmin=2, like=x), np.copy(x)
np.asarray(np.arange(6), like=x)[labels], np.asarray(i, float, like=i)
np.diag(v, 2), np.diag(i[0], -1), np.diag(m[0]), np.diag(x, -1), np.diagonal(cube, 1, 2, 1)
np.diagonal(x, 9), np.diagonal(x.T, -3), np.trace(cube), x.trace(1), np.trace(i)
np.vander(v, 3)  # float32
np.take(x, [5, -1]), x.take(2, axis=1), np.take(v, i, mode="wrap"), np.take(v, i, mode="clip")
np.take(v, m), np.delete(v, [0, -1]), np.delete(x, slice(2), 1), np.take_along_axis(x, i[0], None)
np.insert(v, 0, t), np.insert(x, 0, 1, axis=1), np.insert(x, -1, v, axis=0), np.insert(v, 6, [1, 2])
sliding_window_view(x, (2, 3)), sliding_window_view(x, 2, axis=0)
np.apply_along_axis(lambda row, k: np.outer(row, row * k), 1, cube, 2)
np.dot(v, w), np.dot(2, x), np.dot(x.T, cube.mT), np.dot(i, i.T), np.dot(m, m.T), np.vdot(x, y)
np.inner(x, y), np.outer(x, [1, 2]), np.tensordot(x, y), np.tensordot(v, w, 0), np.vecdot(x, v)
np.einsum("ii", square), np.einsum("bij,jk", cube, x, optimize=True), np.einsum(x, [0, 1], [1])
np.linalg.multi_dot([x, y.T, square]), np.linalg.matrix_power(square, 0), np.kron(v, x)
np.cross(x[:3], y[:3], axis=0), np.cross(v[:3], x[:, :3])
[np.linalg.norm(v, order) for order in (0, 2, 3, -1, np.inf, -np.inf)]
[np.linalg.norm(cube, order, (2, 0), True) for order in ("fro", 1, -1, np.inf, -np.inf)]
np.linalg.norm(cube), np.linalg.norm(x, 1), np.linalg.vector_norm(x, ord=1)
np.diff(x, 2), np.diff(m), np.diff(x, prepend=x[:, :1], append=y), np.diff(i, prepend=0)
np.diff(x, prepend=0)  # float32
np.gradient(v), np.gradient(x, 2, grid), np.gradient(x, grid, axis=1, edge_order=2)
np.gradient(x, edge_order=2), np.gradient(v[:2]), np.gradient(v[:3], edge_order=2)
np.trapezoid(x, dx=t, axis=0), np.trapezoid(x, y), np.trapezoid(x.T, grid, axis=0)
[np.convolve(a, b, mode) for a, b in [(v, w[:4]), (w[:4], v), (i[0], [1, 2])] for mode in MODES]
[np.correlate(a, b, mode) for a, b in [(v, w[:4]), (w[:4], v), (w[:3], v)] for mode in MODES]
[np.convolve(x.ravel(), y.ravel()[:18], mode) for mode in MODES]
np.convolve(v, edges[-2:]), np.convolve(x.ravel(), np.append(y.ravel()[:18], np.nan))
z = x.copy(); np.add(z[1:], z[:-1], out=z[1:]); z
z = x.copy(); r = np.multiply(v, 2, z); r += 1; z
z = x.copy(); np.negative(z, out=z, where=m); z
z = v.copy(); np.sum(x, axis=0, out=z); z
z = v.copy(); x.max(0, out=z); np.add.reduce(x, out=z[::-1]); z
z = x.copy(); np.clip(z, 0, 1, out=z); np.cumsum(z, 1, out=z); z
z = square.copy(); np.matmul(x, y.T, out=z); z
z = x.copy(); np.divmod(x, 2, out=(None, z)), z
z = x.copy(); np.copyto(z, v, where=m); np.putmask(z, x > 1, [7, 8]); z
z = x.copy(); np.put(z, [0, 7], t); z.put(labels, v); z
z = x.T.copy(); np.fill_diagonal(z, v[:3]); z
z = x.copy(); np.subtract.at(z, (labels % 4, labels), 1); np.add.at(z, m, t); z
z = i.copy(); np.minimum.at(z, (slice(None), labels), i[:, :4] - 1); z
z = v.copy(); np.maximum.at(z, labels, holes[0, :4]); np.minimum.at(z, labels, -p[0, :4]); z
z = x.copy(); z[m] = np.clip(np.sqrt(np.abs(z[m])), 0.5, 1) + np.where(y[m] > 0, y[m], 0); z
a = b = np.median(v); a += 1; c = d = np.dot(v, w); c += 1; a, b, c, d
z = x.copy(); np.ravel(z)[0] = 1; np.flip(z)[0] = 2; np.swapaxes(z, 0, 1)[1] = 3; z
z = x.copy(); np.split(z, 2)[1][:] = 0; np.expand_dims(z, 0).squeeze()[0] = 1; z
z = x.copy(); np.moveaxis(z, 0, 1)[2] = 0; np.reshape(z, -1)[1] = 1; np.rot90(z)[0] = 2; z
z = x.copy(); d = np.diag(z); a = np.asarray(z, like=z); z += 1; d, a
z = x.copy(); c = z.copy(), z.flatten(), z.astype(z.dtype), np.take(z, 0, 0); z[0] = 9; c
z = x.copy(); c = np.roll(z, 0), np.tile(z, 1), np.clip(z, -9, 9), np.concatenate([z]); z[0] = 9; c
z = v.copy(); c = np.meshgrid(z), np.real(z), np.array(z, like=z), np.round(z), +z; z[0] = 9; c
z = x.copy(); c = z[:, 0].ravel(), z[::-1].ravel(), z[:, ::2].ravel(); z *= 2; c
z = x.copy(); z[:, 1].ravel()[0] = 9; z[1:].ravel()[0] = 8; z.T.ravel("F")[2] = 7; z
z = x.copy(); np.ascontiguousarray(z.T, like=z)[0] = 9; np.ascontiguousarray(z, like=z)[1] = 8; z
z = v.copy(); c = np.broadcast_to(z, (2, 6)).T[1:], np.broadcast_arrays(z, x); z[2] = 9; c
z = v.copy(); c = np.broadcast_to(z, (2, 6)).reshape(-1); z[0] = 9; c[1] = 8; z, c
z = x.copy(); c = sliding_window_view(z, (2, 2))[::2]; a = c.sum(); z[2] = 9; a, c
z = x.copy(); c = np.diag(z.T), np.diag(z[:3, :3], 1), z[::2].diagonal(); z += 1; c
z = cube.copy(); c = np.einsum("ijk->kij", z); c[1] = 3; c.reshape(4, 6)[0] = 7; z[0] = 1; z, c
z = x.copy(); c = np.einsum(z, [0, 1], [1, 0]), np.einsum("ij->i", z); z[0] = 9; c
z = x.copy().T; z.flat[labels] = t; c = z.flat[:3]; z.flat = [1, 2]; z, c, x.flat[7]
z = v.copy(); np.multiply.at(z, labels, w[:4]); np.maximum.at(z, v > 0, 1); z
z = i.copy(); np.multiply.at(z, labels % 4, 2); np.subtract.at(z, (0, labels), m[0, :4]); z
big == 16777216.0, big <= t + 16777216, np.isin(big, np.float32([2**24]))
np.isin(np.tile(i, 2), np.arange(-40, 3) * 2), np.isin(np.tile(holes, 2), np.tile(holes[:2], 3))
np.histogram(i, 5), np.histogram(big, 7), np.histogram(x, 4, (-1, 1))
np.unwrap(x * 4), np.unwrap(x * 400, period=360, axis=0), np.unwrap(x * 4, 5)
np.unwrap(np.round(x * 2), period=2), np.unwrap(holes * 4)
np.ediff1d(x, [1, 2], t), np.ediff1d(i, to_begin=1)
np.piecewise(x, [x < 0, x > 1], [np.sin, 1, np.square]), np.piecewise(i, [m], [lambda z: z / 2])
np.block([[square, np.eye(4)], [x[:2, :4], y[:2, :4]]]), np.block([v, 1]), np.block([[v], [w]])
np.fft.fftshift(cube), np.fft.ifftshift(cube, 1)
np.roll(x, labels[0], 1), np.roll(x, -9 * labels[0])
np.ravel_multi_index((labels, labels), (6, 7)), np.ravel_multi_index(i[:2], (2, 3), "wrap")
x[np.ix_(labels % 4, labels)], np.take(v, [])
x[np.triu_indices_from(x, 1)], x[np.tril_indices_from(x)], square[np.diag_indices_from(square)]
np.tensordot(sliding_window_view(x, (3, 3)), square[1:, 1:]), x[i % 4] @ y[:, :, None]
"""
