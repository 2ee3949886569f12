"""Generated slides in containers other than plain SVS."""

import struct
from functools import partial
from itertools import product

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage, generate_uid

from tests.support.slides import GLASS, reduced

APERIO = "Aperio Image Library v12.0.15\n|MPP = {}"


def stored_tiles(pixels, tile_px):
    """Padded tiles in file order."""
    height, width = pixels.shape[:2]
    padding = (0, -height % tile_px), (0, -width % tile_px), (0, 0)
    padded = np.pad(pixels, padding, constant_values=GLASS)
    for y in range(0, height, tile_px):
        for x in range(0, width, tile_px):
            yield np.ascontiguousarray(padded[y : y + tile_px, x : x + tile_px])


def write_tiff(path, pixels, mpp=0.5, *, levels=(1,), **options):
    """A generic TIFF whose scale is in its resolution tags; tiled unless `tile=None`."""
    with tifffile.TiffWriter(path) as tiff:
        for down in levels:
            scale = {"resolution": (1e4 / mpp / down,) * 2, "resolutionunit": "CENTIMETER"}
            defaults = {"tile": (256, 256), "photometric": "rgb", "metadata": None, **scale}
            tiff.write(
                reduced(pixels, down) if down > 1 else pixels,
                subfiletype=int(down > 1),
                **{**defaults, **options},
            )
    return path


def write_ome_tiff(path, pixels, mpp=0.5, *, channels_apart=False, **options):
    """Two levels, the second in a sub-directory, with the scale in nanometres."""
    metadata = {"axes": "CYX" if channels_apart else "YXS"}
    for axis in "XY":
        metadata |= {f"PhysicalSize{axis}": mpp * 1000, f"PhysicalSize{axis}Unit": "nm"}
    levels = [pixels, reduced(pixels, 4)]
    if channels_apart:
        levels = [np.moveaxis(level, 2, 0) for level in levels]
    options |= {"tile": (256, 256), "photometric": "minisblack" if channels_apart else "rgb"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(levels[0], subifds=1, metadata=metadata, **options)
        tiff.write(levels[1], subfiletype=1, **options)
    return path


def write_encoded(path, segments, shape, tile_px, description, **options):
    """One level from tiles that are already compressed."""
    tifffile.imwrite(
        path,
        iter(segments),
        shape=shape,
        dtype=np.uint8,
        tile=(tile_px, tile_px),
        description=description,
        metadata=None,
        **options,
    )
    return path


def write_svs_with_tables(path, pixels, colours, tile_px=240):
    """JPEG tiles as Aperio stores them: tables kept apart, and no marker for the colour space."""
    space = "RGB" if colours == "rgb" else "YCBCR"
    sampling = "444" if colours == "rgb" else colours
    bodies = []
    for tile in stored_tiles(pixels, tile_px):
        stream = imagecodecs.jpeg8_encode(tile, 85, outcolorspace=space, subsampling=sampling)
        tables, body, at = b"\xff\xd8", b"\xff\xd8", 2
        while (marker := stream[at + 1]) != 0xDA:
            end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
            if marker in (0xDB, 0xC4):
                tables += stream[at:end]
            elif marker == 0xC0:
                body += stream[at:end]
            at = end
        body = bytearray(body + stream[at:])
        # Components named R, G and B would give the colour space away.
        scan = body.index(b"\xff\xda", 21)
        body[12:19:3] = body[scan + 5 : scan + 10 : 2] = b"\x01\x02\x03"
        bodies.append(bytes(body))
    write_encoded(
        path,
        bodies,
        pixels.shape,
        tile_px,
        APERIO.format(0.5),
        compression="jpeg",
        photometric="ycbcr",
        subsampling={"444": (1, 1), "422": (2, 1), "420": (2, 2)}[sampling],
        jpegtables=tables + b"\xff\xd9",
    )
    if colours == "rgb":
        overwrite_tag(path, "PhotometricInterpretation", 2)
    return path


def write_jpeg2000_svs(path, pixels, compression):
    """Aperio's 33003 (YCbCr) or 33005 (RGB)."""
    if compression == 33003:
        pixels = np.asarray(Image.fromarray(pixels).convert("YCbCr"))
    tiles = stored_tiles(pixels, 256)
    segments = [imagecodecs.jpeg2k_encode(it, codecformat="j2k", mct=False) for it in tiles]
    options = {"compression": "jpeg2000", "photometric": "rgb"}
    write_encoded(path, segments, pixels.shape, 256, APERIO.format(0.5), **options)
    overwrite_tag(path, "Compression", compression)
    return path


def overwrite_tag(path, name, value):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags[name].overwrite(value)


def write_scn(path, pixels, origin_px):
    """A Leica slide at 0.5 µm/px: one scanned area, with unscanned glass around it."""
    x, y = origin_px
    glass_px = pixels.shape[1] + 2 * x, pixels.shape[0] + 2 * y
    return write_scn_regions(path, glass_px, [(origin_px, [pixels], (1,))])


def write_scn_regions(path, glass_px, regions):
    """Each region is its corner, its focal planes, and the downsamples of its levels."""
    pages, images = [], ""
    for (x, y), planes, downs in regions:
        (height, width), levels = planes[0].shape[:2], ""
        for (z, plane), (rank, down) in product(enumerate(planes), enumerate(downs)):
            size = f'sizeX="{width // down}" sizeY="{height // down}"'
            levels += f'<dimension {size} r="{rank}" z="{z}" ifd="{len(pages)}"/>'
            pages.append(reduced(plane, down))
        images += f"""<image><pixels>{levels}</pixels>
<view sizeX="{width * 500}" sizeY="{height * 500}" offsetX="{x * 500}" offsetY="{y * 500}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image>"""
    description = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{glass_px[0] * 500}" sizeY="{glass_px[1] * 500}">{images}</collection></scn>"""
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    layout = {"tile": (256, 256), "photometric": "rgb", "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for page in pages:
            tiff.write(page, description=description, **scale, **layout)
    return path


def write_czi(path, regions):
    """A Zeiss slide at 0.5 µm/px, in JPEG XR. Each region is its corner and its focal planes."""

    def segment(name, content):
        size = -(-len(content) // 32) * 32
        return struct.pack("<16sqq", name, size, len(content)) + content.ljust(size, b"\0")

    start, body, entries = 32 + 512, b"", []
    for scene, ((x, y), planes) in enumerate(regions):
        for (z, plane), down in product(enumerate(planes), (1, 2, 4)):
            level, (height, width) = reduced(plane, down), plane.shape[:2]
            axes = [(b"X", x, width, level.shape[1]), (b"Y", y, height, level.shape[0])]
            axes += [(b"C", 0, 1, 1), (b"Z", z, 1, 1), (b"S", scene, 1, 1)]
            axes += [(b"M", 0, 1, 1)] * (down == 1)
            place, is_reduced = start + len(body), 2 * (down > 1)
            entry = struct.pack("<2siqiiB5xi", b"DV", 3, place, 0, 4, is_reduced, len(axes))
            entry += b"".join(struct.pack("<4siifi", *axis[:3], 0, axis[3]) for axis in axes)
            # The last byte of the pixel format's GUID makes it decode blue first, as Zeiss's do.
            data = imagecodecs.jpegxr_encode(level)
            data = data.replace(b"\x8d\xc9\x0d", b"\x8d\xc9\x0c", 1)
            head = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
            body += segment(b"ZISRAWSUBBLOCK", head + data)
            entries.append(entry)
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    scale = "".join(f'<Distance Id="{axis}"><Value>5e-07</Value></Distance>' for axis in "XY")
    xml = f"<ImageDocument><Metadata><Scaling><Items>{scale}</Items></Scaling></Metadata>"
    xml = f"{xml}</ImageDocument>".encode()
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    places = start + len(body), start + len(body) + len(directory)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, *places, 0, 0).ljust(512, b"\0")
    path.write_bytes(segment(b"ZISRAWFILE", header) + body + directory + metadata)
    return path


def write_vms(path, pixels, centre_offset_nm=(0, 0)):
    """A Hamamatsu slide at 0.5 µm/px: an index file and JPEGs. Sides must be multiples of 16."""
    height, width = pixels.shape[:2]
    for name, down in (("image", 1), ("map", 2), ("macro", 8)):
        image = Image.fromarray(reduced(pixels, down))
        image.save(path.with_name(f"{name}.jpg"), quality=90, subsampling=0, restart_marker_rows=1)
    path.write_text(
        "[Virtual Microscope Specimen]\nNoLayers=1\nNoJpegColumns=1\nNoJpegRows=1\n"
        "ImageFile=image.jpg\nMapFile=map.jpg\nMacroImage=macro.jpg\n"
        f"PhysicalWidth={width * 500}\nPhysicalHeight={height * 500}\n"
        f"XOffsetFromSlideCentre={centre_offset_nm[0]}\n"
        f"YOffsetFromSlideCentre={centre_offset_nm[1]}\n"
    )
    return path


def write_dicom(
    folder,
    pixels,
    *,
    photometric="YBR_FULL_422",
    suffix=".dcm",
    padded=False,
    before=(),
    mpp=0.5,
    encoding=None,
    **attributes,
):
    """A series of two levels. OpenSlide rejects `photometric="YBR_FULL"`.

    `padded` levels count whole frames in their size, as Philips's do. `before` are focal planes.
    `encoding` is a transfer syntax and its encoder, in place of JPEG.
    """
    folder.mkdir(parents=True, exist_ok=True)
    shared = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    uids = {name: generate_uid() for name in shared}
    sampling = "444" if photometric == "YBR_FULL" else "422"
    jpeg = partial(imagecodecs.jpeg8_encode, level=95, subsampling=sampling)
    syntax, encode = encoding or (JPEGBaseline8Bit, jpeg)
    paths = []
    for down in (1, 4):
        level = reduced(pixels, down)
        tiles = [it for each in (*before, pixels) for it in stored_tiles(reduced(each, down), 256)]
        rows, columns = (side + -side % 256 * padded for side in level.shape[:2])
        frames = list(map(encode, tiles))
        measures = _dataset(
            PixelSpacing=[round(mpp * down / 1000, 12)] * 2,
            SliceThickness=0.001,
            SpacingBetweenSlices=0.001,
        )
        data = _dataset(
            **uids,
            SOPClassUID=VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=generate_uid(),
            Modality="SM",
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=columns,
            TotalPixelMatrixRows=rows,
            TotalPixelMatrixFocalPlanes=1 + len(before),
            NumberOfOpticalPaths=1,
            OpticalPathSequence=[_dataset(OpticalPathIdentifier="0")],
            SharedFunctionalGroupsSequence=[_dataset(PixelMeasuresSequence=[measures])],
            ImagedVolumeWidth=pixels.shape[1] * 0.0005,
            ImagedVolumeHeight=pixels.shape[0] * 0.0005,
            ImagedVolumeDepth=1,
            Rows=256,
            Columns=256,
            NumberOfFrames=len(frames),
            SamplesPerPixel=3,
            PhotometricInterpretation=photometric,
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            PixelData=encapsulate(frames) if syntax.is_compressed else b"".join(frames),
        )
        data.update(attributes)
        data.file_meta = FileMetaDataset()
        data.file_meta.TransferSyntaxUID = syntax
        paths.append(folder / f"{data.SOPInstanceUID}{suffix}")
        data.save_as(paths[-1], enforce_file_format=True)
    return paths


def make_sparse(path, left_out=(), height_of=lambda frame: 0):
    """Store a DICOM level's frames backwards and with their positions, but for those `left_out`."""
    data = dcmread(path)
    frames = list(generate_frames(data.PixelData))
    kept = [at for at in reversed(range(len(frames))) if at not in left_out]
    columns, groups = -(-data.TotalPixelMatrixColumns // 256), []
    for at in kept:
        place = _dataset(
            ColumnPositionInTotalImagePixelMatrix=at % columns * 256 + 1,
            RowPositionInTotalImagePixelMatrix=at // columns * 256 + 1,
            ZOffsetInSlideCoordinateSystem=height_of(at),
        )
        groups.append(_dataset(PlanePositionSlideSequence=[place]))
    data.DimensionOrganizationType, data.PerFrameFunctionalGroupsSequence = "TILED_SPARSE", groups
    data.NumberOfFrames, data.PixelData = len(kept), encapsulate([frames[at] for at in kept])
    data.save_as(path)


def encapsulate_again(path, **options):
    data = dcmread(path)
    data.PixelData = encapsulate(list(generate_frames(data.PixelData)), **options)
    data.save_as(path)


def concatenate(path):
    """Spread a DICOM level over two files, and return the second."""
    data, second = dcmread(path), path.with_stem("rest")
    frames = list(generate_frames(data.PixelData))
    data.SOPInstanceUIDOfConcatenationSource, data.ConcatenationUID = generate_uid(), generate_uid()
    for number, (target, start, stop) in enumerate([(path, 0, 7), (second, 7, len(frames))], 1):
        data.SOPInstanceUID, data.InConcatenationNumber = generate_uid(), number
        data.ConcatenationFrameOffsetNumber, data.NumberOfFrames = start, stop - start
        data.PixelData = encapsulate(frames[start:stop])
        data.save_as(target, enforce_file_format=True)
    return second


def write_philips(path, pixels):
    """A Philips TIFF at 0.5 µm/px, as CAMELYON's are: levels that are padded to whole tiles."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def objects(kind, *contents):
        listed = "".join(f'<DataObject ObjectType="{kind}">{it}</DataObject>' for it in contents)
        return f"<Array>{listed}</Array>"

    spacings = [attribute("DICOM_PIXEL_SPACING", f'"{mm}" "{mm}"') for mm in (0.0005, 0.002)]
    levels = objects("PixelDataRepresentation", *spacings)
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0]
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", levels)
    scans = attribute("PIM_DP_SCANNED_IMAGES", objects("DPScannedImage", scan))
    described = {"description": f'<DataObject ObjectType="DPUfsImport">{scans}</DataObject>'}
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for down in (1, 4):
            level = reduced(pixels, down)
            padding = [(0, -side % 256) for side in level.shape[:2]] + [(0, 0)]
            level = np.pad(level, padding, constant_values=GLASS)
            own = {"subfiletype": 1} if down > 1 else described
            tiff.write(level, software="Philips DP v1.0", **own, **options)
    return path


def _dataset(**attributes):
    data = Dataset()
    data.update(attributes)
    return data
